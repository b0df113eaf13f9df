"""What was measured in one study, and the patient's facts at that time. Every reported value is derived from this."""

from datetime import date
from enum import StrEnum

from pydantic import BaseModel

from node.clinical.header_facts import HeaderFacts
from node.clinical.identity import PatientIdentity
from node.clinical.liver_segments import LiverSegments, list_segment_flags
from node.clinical.patient import Patient, Visit
from node.core.anatomy import KIDNEYS, LIVER, ORGANS, StructureKey, ValidStructureKey, get_display_name
from node.core.findings import Flag, FlagCode
from node.imaging.references import SeriesSummary


class ReviewStatus(StrEnum):
    """What a person has done with a mask."""

    UNREVIEWED = "unreviewed"
    ACCEPTED = "accepted"
    CORRECTED = "corrected"


class Region(BaseModel, frozen=True):
    """A part of an organ that a person drew, such as a lobe or a tumor. The organ's mask includes it."""

    label: str  # text from a viewer; unique within the organ
    volume_ml: float


class OrganMeasurement(BaseModel, frozen=True):
    """One organ in one series."""

    segmented_ml: float | None = None  # the volume of the mask, also if it is withheld; None without a mask
    findings: list[Flag] = []
    review: ReviewStatus = ReviewStatus.UNREVIEWED
    regions: list[Region] = []
    corrected_slices: list[int] = []
    automatic_ml: float | None = None  # the network's volume, unless it was withheld or of low confidence
    interval_fraction: float | None = None  # the half-width of the 95% interval, if the network drew the organ
    is_truncated: bool = False  # the scan cuts the network's mask, so no edit can make the volume complete

    @classmethod
    def from_network(
        cls, segmented_ml: float | None, findings: list[Flag], interval_fraction: float | None = None
    ) -> OrganMeasurement:
        """Create the measurement of an unreviewed mask from `segmented_ml`, `findings` and `interval_fraction`."""
        organ = cls(segmented_ml=segmented_ml, findings=findings, interval_fraction=interval_fraction)
        is_truncated = any(flag.code == FlagCode.ORGAN_CUT_OFF for flag in findings)
        automatic_ml = None if organ.has_low_confidence else organ.volume_ml
        return organ.model_copy(update={"automatic_ml": automatic_ml, "is_truncated": is_truncated})

    @property
    def is_edited(self) -> bool:
        """Whether it holds a person's work, which only a person may replace."""
        return self.review == ReviewStatus.CORRECTED or bool(self.regions)

    @property
    def has_low_confidence(self) -> bool:
        """Whether the mask awaits review."""
        return any(flag.code == FlagCode.LOW_CONFIDENCE for flag in self.findings)

    @property
    def volume_ml(self) -> float | None:
        """The volume of the mask, unless a finding withholds it."""
        return None if any(flag.withholds_volume for flag in self.findings) else self.segmented_ml


class SeriesMeasurement(BaseModel, frozen=True):
    """The organs that one series contributes to a study. One SEG holds their masks."""

    series: SeriesSummary
    profile: str
    model: str  # names and releases
    seen_only_in_simulation: list[str] = []
    fingerprint: str = ""  # of the images, the models and the software version
    slice_count: int = 0
    header: HeaderFacts = HeaderFacts()
    organs: dict[ValidStructureKey, OrganMeasurement]  # also those that were sought and not found
    findings: list[Flag] = []  # about the images, not about one organ
    corrected_slice_fraction: float | None = None  # of the slices that hold an organ (Chlebus 2019)
    is_chosen: bool = False  # a person selected this series, so the routing's choice does not replace it
    withdrawal_reason: str | None = None  # if set, no volume of this series is reported
    directory: str = ""  # of its SEG, masks and preview, relative to the results directory
    mask_revision: int = 0  # the revision in which a mask of this series last changed
    tracking_uids: dict[str, str] = {}  # by segment key; new whenever a mask changes, so they identify an edit's base
    liver_segments: LiverSegments | None = None  # if they were requested; a second SEG holds their masks

    @property
    def edited_organs(self) -> set[StructureKey]:
        """The organs that hold a person's work, which only a person may replace."""
        has_corrected_segments = self.liver_segments and self.liver_segments.is_corrected
        return {
            key for key, organ in self.organs.items() if organ.is_edited or (key == LIVER and has_corrected_segments)
        }

    @property
    def accepted_organs(self) -> set[StructureKey]:
        """The organs whose masks a person has accepted or signed as the network drew them."""
        return {key for key, organ in self.organs.items() if organ.review == ReviewStatus.ACCEPTED}

    @property
    def review(self) -> ReviewStatus:
        """`CORRECTED` if any organ is, `ACCEPTED` if every segmented organ is, else `UNREVIEWED`."""
        return _summarize_review(list(self.organs.values()))

    def get_volume_ml(self, organ: StructureKey) -> float | None:
        """Return the volume of `organ` in this series, or `None` if it is missing, withheld or withdrawn."""
        return self.organs[organ].volume_ml if organ in self.organs and not self.withdrawal_reason else None


class Remeasurement(BaseModel, frozen=True):
    """The kidney volumes that `model` gives a series that another model measured. Only growth uses them."""

    fingerprint: str  # of that series
    model: str
    volumes_ml: dict[ValidStructureKey, float]  # empty if the series could not be measured again


class Measurement(BaseModel, frozen=True):
    """One patient's study in one modality. Each organ is in exactly one of `series`."""

    study_uid: str
    study_date: date | None
    modality: str
    accession_number: str = ""
    identity: PatientIdentity
    patient_name: str = ""
    patient: Patient = Patient()
    series: list[SeriesMeasurement]
    remeasurements: list[Remeasurement] = []  # of this study and earlier ones, all with one model

    @property
    def patient_key(self) -> str:
        """The key that all of this patient's studies share."""
        return self.identity.compute_key(self.study_uid)

    @property
    def visit(self) -> Visit:
        """The study's date and headers, from which the facts are resolved."""
        header = HeaderFacts.from_series_facts([series.header for series in self.series])
        return Visit(self.study_uid, self.study_date, header)

    @property
    def organs(self) -> dict[StructureKey, OrganMeasurement]:
        """Every organ that was sought, in the order of the structure table."""
        return {organ: series.organs[organ] for organ in ORGANS for series in self.series if organ in series.organs}

    @property
    def review(self) -> ReviewStatus:
        """`CORRECTED` if any organ is, `ACCEPTED` if every segmented organ is, else `UNREVIEWED`."""
        return _summarize_review(list(self.organs.values()))

    @property
    def liver_segments(self) -> LiverSegments | None:
        """The segments of the liver, also if they are withheld."""
        return next((series.liver_segments for series in self.series if series.liver_segments), None)

    @property
    def includes_kidneys(self) -> bool:
        """Whether both kidneys were sought."""
        return set(KIDNEYS) <= self.organs.keys()

    @property
    def absent_kidney(self) -> StructureKey | None:
        """The kidney that is recorded as absent, unless a mask contradicts that."""
        organ = self.organs.get(self.patient.absent_kidney or "")
        return self.patient.absent_kidney if organ and organ.segmented_ml is None else None

    def find_series(self, organ: StructureKey) -> SeriesMeasurement | None:
        """Return the series in which `organ` was sought."""
        return next((series for series in self.series if organ in series.organs), None)

    def get_volume_ml(self, organ: StructureKey) -> float | None:
        """Return the reportable volume of `organ`, or `None` if it is missing or withheld."""
        series = self.find_series(organ)
        return series.get_volume_ml(organ) if series and not self._is_mask_of_absent_kidney(organ) else None

    def has_low_confidence(self, *organs: StructureKey) -> bool:
        """Return whether the mask of any of `organs` awaits review."""
        return any(self.organs[organ].has_low_confidence for organ in organs if organ in self.organs)

    @property
    def present_kidneys(self) -> list[StructureKey]:
        """The kidneys that make up TKV."""
        return [kidney for kidney in KIDNEYS if kidney != self.absent_kidney]

    @property
    def tkv_ml(self) -> float | None:
        """The total kidney volume, or `None` if a kidney that should be there has no volume."""
        volumes = [self.get_volume_ml(kidney) for kidney in self.present_kidneys]
        return None if None in volumes else sum(filter(None, volumes))

    def compute_interval_fraction(self, *organs: StructureKey) -> float | None:
        """Return the half-width of the 95% interval of the total volume of `organs`, as a fraction of that volume.

        The half-widths add, since one boundary convention shifts every organ of a scan the same way.
        """
        total_ml = half_width_ml = 0.0
        for organ in organs:
            volume_ml = self.get_volume_ml(organ)
            if not volume_ml or (fraction := self.organs[organ].interval_fraction) is None:
                return None
            total_ml, half_width_ml = total_ml + volume_ml, half_width_ml + volume_ml * fraction
        return half_width_ml / total_ml

    @property
    def flags(self) -> list[Flag]:
        """Every flag of the study."""
        series_flags = (flag for series in self.series for flag in self._list_series_flags(series))
        return [*dict.fromkeys(series_flags), *self.patient.flags]

    def list_flags(self, series: SeriesMeasurement) -> list[Flag]:
        """Return the flags that concern `series` or the patient."""
        return [*self._list_series_flags(series), *self.patient.flags]

    def _is_mask_of_absent_kidney(self, organ: StructureKey) -> bool:
        is_contradicted = organ == self.patient.absent_kidney and organ != self.absent_kidney
        return is_contradicted and self.organs[organ].review != ReviewStatus.CORRECTED

    def _list_series_flags(self, series: SeriesMeasurement) -> list[Flag]:
        if series.withdrawal_reason:
            return [Flag(FlagCode.WITHDRAWN, f"The result is withdrawn: {series.withdrawal_reason}", None, True)]
        flags = [*(flag for organ in series.organs.values() for flag in organ.findings), *series.findings]
        for key, organ in series.organs.items():
            name = get_display_name(key)
            if key == self.absent_kidney:
                message = f"A person has confirmed that there is no {name}. TKV is the other kidney alone."
                flags.append(Flag(FlagCode.SINGLE_KIDNEY, message, key))
            elif organ.segmented_ml is None:
                consequence = " TKV waits until a person confirms that it is absent." if key in KIDNEYS else ""
                flags.append(Flag(FlagCode.ORGAN_MISSING, f"The {name} was not found.{consequence}", key, True))
            elif key == self.patient.absent_kidney:
                message = (
                    f"The {name} is recorded as absent, but {organ.segmented_ml:.0f} mL is segmented there. Confirm "
                    "that it is absent, or correct the patient's record."
                )
                flags.append(Flag(FlagCode.FACT_CONFLICT, message, key, self._is_mask_of_absent_kidney(key)))
        if series.liver_segments:
            flags += list_segment_flags(series.liver_segments, series.get_volume_ml(LIVER), self.patient, self.modality)
        return flags


def _summarize_review(organs: list[OrganMeasurement]) -> ReviewStatus:
    if any(organ.review == ReviewStatus.CORRECTED for organ in organs):
        return ReviewStatus.CORRECTED
    statuses = {organ.review for organ in organs if organ.segmented_ml is not None}
    return ReviewStatus.ACCEPTED if statuses == {ReviewStatus.ACCEPTED} else ReviewStatus.UNREVIEWED
