"""The values derived from a measurement, and the conditions under which each applies. All outputs report these."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Self

from node.clinical import formulas
from node.clinical.facts import ADULT_AGE_YEARS, FactName
from node.clinical.growth import DEFAULT_INTERVAL_FRACTION, Growth, GrowthBasis
from node.clinical.liver_segments import LiverParts, compute_liver_parts, find_withholding_reason
from node.clinical.measurement import Measurement
from node.core.anatomy import KIDNEYS, LIVER, StructureKey

MAYO_MIN_AGE_YEARS, MAYO_MAX_AGE_YEARS = 15, 80

type Interval = tuple[float, float]  # the bounds of a 95% interval


class Quantity(StrEnum):
    """A derived quantity. Its value is its JSON key and CSV column."""

    TKV_ML = "tkv_ml", "TKV", "mL", 1
    HTTKV_ML_PER_M = "httkv_ml_per_m", "htTKV", "mL/m", 1
    HTTLV_ML_PER_M = "httlv_ml_per_m", "htTLV", "mL/m", 1
    TAV_ML = "tav_ml", "TAV (TKV + liver)", "mL", 1
    STANDARD_LIVER_VAUTHEY_ML = "standard_liver_vauthey_ml", "Standard liver (Vauthey)", "mL", 1
    STANDARD_LIVER_URATA_ML = "standard_liver_urata_ml", "Standard liver (Urata)", "mL", 1
    TKV_GROWTH_PERCENT_PER_YEAR = "tkv_growth_percent_a_year", "TKV growth", "%/year", 2
    HEIGHT_M = "height_m", "Height", "m", 2

    label: str
    unit: str
    decimals: int

    def __new__(cls, key: str, label: str, unit: str, decimals: int) -> Self:
        quantity = str.__new__(cls, key)
        quantity._value_, quantity.label, quantity.unit, quantity.decimals = key, label, unit, decimals
        return quantity

    def format_value(self, value: float) -> str:
        """Format `value` with this quantity's precision and unit."""
        return f"{value:.{self.decimals}f} {self.unit}"


@dataclass(frozen=True)
class Classification:
    """A class or grade. `note` gives its conditions or, if `value` is `None`, the reason that there is none."""

    value: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class RegionVolume:
    """A region that a person drew. Its values are withheld with its organ's."""

    label: str
    organ: StructureKey
    volume_ml: float | None
    percent_of_organ: float | None


@dataclass(frozen=True)
class DerivedMeasurements:
    """The reported values, rounded for display after all arithmetic."""

    volumes_ml: dict[StructureKey, float | None]
    regions: list[RegionVolume]
    quantities: dict[Quantity, float | None]  # those that apply to the profile; None if withheld
    mayo_class: Classification
    liver_grade: Classification
    growth_note: str | None
    volume_intervals_ml: dict[StructureKey, Interval] = field(default_factory=dict)
    quantity_intervals: dict[Quantity, Interval] = field(default_factory=dict)
    liver_parts: LiverParts | None = None  # None unless liver segments were requested and are not withheld


def compute_derived_measurements(measurement: Measurement, growth: Growth | None = None) -> DerivedMeasurements:
    """Compute every quantity and classification that applies to `measurement` and `growth`."""
    patient, liver_ml, tkv_ml = measurement.patient, measurement.get_volume_ml(LIVER), measurement.tkv_ml
    height_m = patient.height_m
    httkv, httlv = (
        height_m and volume_ml and formulas.compute_height_adjusted_volume(volume_ml, height_m)
        for volume_ml in (tkv_ml, liver_ml)
    )
    includes_liver = LIVER in measurement.organs
    is_adult = (patient.age_years or ADULT_AGE_YEARS) >= ADULT_AGE_YEARS
    quantities: dict[Quantity, float | None] = {}
    if measurement.includes_kidneys:
        quantities |= {Quantity.TKV_ML: tkv_ml, Quantity.HTTKV_ML_PER_M: httkv}
    if includes_liver and (height_m or measurement.includes_kidneys):
        quantities[Quantity.HTTLV_ML_PER_M] = httlv
    if includes_liver and measurement.includes_kidneys:
        quantities[Quantity.TAV_ML] = tkv_ml and liver_ml and tkv_ml + liver_ml
    if includes_liver and height_m and (weight_kg := patient.weight_kg) and is_adult:
        quantities[Quantity.STANDARD_LIVER_VAUTHEY_ML] = formulas.compute_standard_liver_vauthey_ml(height_m, weight_kg)
        quantities[Quantity.STANDARD_LIVER_URATA_ML] = formulas.compute_standard_liver_urata_ml(height_m, weight_kg)
    if growth:
        quantities[Quantity.TKV_GROWTH_PERCENT_PER_YEAR] = growth.percent_per_year
    if height_m:
        quantities[Quantity.HEIGHT_M] = height_m
    return DerivedMeasurements(
        {organ: _round_optional(measurement.get_volume_ml(organ), 1) for organ in measurement.organs},
        _list_region_volumes(measurement),
        {quantity: _round_optional(value, quantity.decimals) for quantity, value in quantities.items()},
        _classify_kidneys(measurement, httkv) if measurement.includes_kidneys else Classification(),
        _classify_liver(measurement, httlv) if includes_liver else Classification(),
        _format_growth_note(growth, measurement),
        {
            organ: interval
            for organ in measurement.organs
            if (interval := _compute_interval(measurement.get_volume_ml(organ), measurement, organ))
        },
        {
            quantity: interval
            for quantity in (Quantity.TKV_ML, Quantity.HTTKV_ML_PER_M)
            if (interval := _compute_interval(quantities.get(quantity), measurement, *measurement.present_kidneys))
        },
        _compute_reported_parts(measurement),
    )


def _compute_reported_parts(measurement: Measurement) -> LiverParts | None:
    segments, liver_ml = measurement.liver_segments, measurement.get_volume_ml(LIVER)
    if not (segments and liver_ml) or find_withholding_reason(segments, liver_ml, measurement.patient):
        return None
    return compute_liver_parts(segments, liver_ml)


def _compute_interval(value: float | None, measurement: Measurement, *organs: StructureKey) -> Interval | None:
    """Return the interval of `value`, which is proportional to the total volume of `organs`."""
    if value is None or (fraction := measurement.compute_interval_fraction(*organs)) is None:
        return None
    return round(value * (1 - fraction), 1), round(value * (1 + fraction), 1)


def _list_region_volumes(measurement: Measurement) -> list[RegionVolume]:
    volumes = []
    for key, organ in measurement.organs.items():
        organ_ml = measurement.get_volume_ml(key)
        for region in organ.regions:
            volume_ml, percent = (
                (round(region.volume_ml, 1), round(100 * region.volume_ml / organ_ml, 1)) if organ_ml else (None, None)
            )
            volumes.append(RegionVolume(region.label, key, volume_ml, percent))
    return volumes


def _round_optional(value: float | None, decimals: int) -> float | None:
    return None if value is None else round(value, decimals)


def _classify_kidneys(measurement: Measurement, httkv: float | None) -> Classification:
    patient, age_years = measurement.patient, measurement.patient.age_years
    if not patient.is_affirmed(FactName.ADPKD):
        return _withhold_mayo_class("ADPKD is not stated")
    if patient.is_affirmed(FactName.ATYPICAL_MORPHOLOGY):
        return _withhold_mayo_class(
            "the morphology is atypical (class 2), for which htTKV does not predict progression"
        )
    if any(measurement.organs[kidney].segmented_ml is None for kidney in KIDNEYS):
        return _withhold_mayo_class("it requires two kidneys")
    if httkv is None:
        return _withhold_mayo_class("there is no htTKV")
    if measurement.has_low_confidence(*KIDNEYS):
        return _withhold_mayo_class("a kidney's segmentation requires review")
    if age_years is None:
        return _withhold_mayo_class(
            "the birth date and the age disagree" if measurement.visit.header.ages_years else "the age is unknown"
        )
    if not MAYO_MIN_AGE_YEARS <= age_years <= MAYO_MAX_AGE_YEARS:
        return _withhold_mayo_class(f"it is valid for ages {MAYO_MIN_AGE_YEARS} to {MAYO_MAX_AGE_YEARS}")
    mayo_class = formulas.compute_mayo_class(httkv, age_years)
    note = (
        f"Mayo class {mayo_class} at age {age_years}, if morphology is typical (bilateral and diffuse); "
        "exophytic cysts count."
    )
    fraction = measurement.compute_interval_fraction(*KIDNEYS) or DEFAULT_INTERVAL_FRACTION
    lowest, highest = (formulas.compute_mayo_class(httkv * (1 + sign * fraction), age_years) for sign in (-1, 1))
    if lowest != highest:
        note += f" The uncertainty of htTKV (±{fraction:.0%}) spans classes {lowest} to {highest}."
    return Classification(mayo_class, note)


def _withhold_mayo_class(reason: str) -> Classification:
    return Classification(note=f"No Mayo class: {reason}.")


def _classify_liver(measurement: Measurement, httlv: float | None) -> Classification:
    if not any(map(measurement.patient.is_affirmed, (FactName.ADPKD, FactName.POLYCYSTIC_LIVER))):
        return Classification()
    if httlv is None or measurement.has_low_confidence(LIVER):
        reason = "the segmentation requires review" if httlv else "there is no htTLV"
        return Classification(note=f"No liver grade: {reason}.")
    grade = formulas.compute_polycystic_liver_grade(httlv)
    return Classification(grade, f"Polycystic liver grade by htTLV: {grade}, if the liver is polycystic.")


def _format_growth_note(growth: Growth | None, measurement: Measurement) -> str | None:
    sentences = [_describe_growth(growth)] if growth else []
    is_model_independent = growth and growth.basis == GrowthBasis.REVIEWED
    if not is_model_independent and not all(item.volumes_ml for item in measurement.remeasurements):
        sentences.append("Growth leaves out a study that is from another model and could not be measured again.")
    return " ".join(sentences) or None


def _describe_growth(growth: Growth) -> str:
    interval_years = growth.interval_days / formulas.DAYS_PER_YEAR
    note = (
        f"TKV has changed by {growth.change_percent:+.1f}% in {interval_years:.1f} years, which is "
        f"{'within' if growth.is_within_error else 'beyond'} measurement error ({growth.error_percent:.1f}% "
        "between these two scans)."
    )
    if len(growth.points) > 2 and growth.basis:
        note += f" The rate is fitted to {len(growth.points)} visits."
    if growth.basis == GrowthBasis.REVIEWED:
        note += " Basis: reviewed masks at every visit."
    elif growth.basis == GrowthBasis.AUTOMATIC:
        note += " Basis: automatic masks at every visit."
        differing_points = [point for point in growth.points if point.tkv_ml != point.reported_tkv_ml]
        if corrected_count := sum(not point.is_remeasured for point in differing_points):
            note += f" Corrections at {corrected_count} of {len(growth.points)} visits are left out."
        if remeasured_count := sum(point.is_remeasured for point in growth.points):
            note += (
                f" {remeasured_count} of {len(growth.points)} visits were measured again, so that all are from one "
                "model; their reports give other volumes."
            )
    return note
