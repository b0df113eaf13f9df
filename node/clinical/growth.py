"""TKV growth against the same patient's earlier studies, comparing like with like."""

import math
import statistics
from collections.abc import Sequence
from datetime import date
from enum import StrEnum

from pydantic import BaseModel

from node.clinical.formulas import DAYS_PER_YEAR
from node.clinical.measurement import Measurement, Remeasurement, ReviewStatus, SeriesMeasurement

MIN_INTERVAL_DAYS = 181  # the shortest six months
DEFAULT_INTERVAL_FRACTION = 1.96 * 0.03  # for a volume without an interval: an assumed variation of 3%


class GrowthBasis(StrEnum):
    """Which volumes are compared. A reader's boundary differs from the network's by more than a year's growth."""

    REVIEWED = "reviewed"  # the reported volumes, where a person has reviewed the same kidneys at every visit
    AUTOMATIC = "automatic"  # the network's volumes, also at a visit that was corrected afterwards


class GrowthPoint(BaseModel, frozen=True):
    """One visit."""

    study_date: date
    tkv_ml: float
    reported_tkv_ml: float  # differs from `tkv_ml` where the basis leaves a correction out
    interval_fraction: float = DEFAULT_INTERVAL_FRACTION  # the half-width of the 95% interval of `tkv_ml`
    is_remeasured: bool = False  # `tkv_ml` is from another model than the visit's report


class Growth(BaseModel, frozen=True):
    """The growth up to one study."""

    basis: GrowthBasis | None  # None in a result of format 1, which compared the reported volumes as they were
    points: list[GrowthPoint]  # oldest first, ending with this study
    percent_per_year: float

    @property
    def interval_days(self) -> int:
        """The time from the first visit to the last."""
        return (self.points[-1].study_date - self.points[0].study_date).days

    @property
    def change_percent(self) -> float:
        """The change from the first visit to the last."""
        return 100 * (self.points[-1].tkv_ml / self.points[0].tkv_ml - 1)

    @property
    def error_percent(self) -> float:
        """The change that the intervals of the first and the last volume can explain."""
        return 100 * math.hypot(self.points[0].interval_fraction, self.points[-1].interval_fraction)

    @property
    def is_within_error(self) -> bool:
        """Whether two scans of an unchanged patient could differ by `change_percent`."""
        return abs(self.change_percent) <= self.error_percent


def compute_growth(measurement: Measurement, other_measurements: Sequence[Measurement]) -> Growth | None:
    """Return the growth from the comparable earlier studies among `other_measurements` to `measurement`."""
    for basis in GrowthBasis:
        points = _list_points(measurement, other_measurements, basis, [])
        if basis == GrowthBasis.AUTOMATIC and (remeasurements := measurement.remeasurements):
            points = max(points, _list_points(measurement, other_measurements, basis, remeasurements), key=len)
        if points:
            return Growth(basis=basis, points=points, percent_per_year=fit_growth_rate(points))
    return None


def list_series_of_mixed_models(
    measurement: Measurement, other_measurements: Sequence[Measurement]
) -> list[SeriesMeasurement]:
    """Return the kidneys' series of `measurement`, then of the earlier `other_measurements` that could give it growth.

    The list is empty unless more than one model measured them.
    """
    visits = _list_visits(measurement, other_measurements, GrowthBasis.AUTOMATIC)
    all_series = {series.fingerprint: series for visit, _ in reversed(visits) for series in _list_kidney_series(visit)}
    return list(all_series.values()) if len({series.model for series in all_series.values()}) > 1 else []


def fit_growth_rate(points: Sequence[GrowthPoint]) -> float:
    """Return the rate in % per year of the least-squares exponential through `points`."""
    years = [(point.study_date - points[0].study_date).days / DAYS_PER_YEAR for point in points]
    slope, _ = statistics.linear_regression(years, [math.log(point.tkv_ml) for point in points])
    return 100 * math.expm1(slope)


def _list_reviewed_kidneys(measurement: Measurement) -> list[str]:
    return [key for key in measurement.present_kidneys if measurement.organs[key].review != ReviewStatus.UNREVIEWED]


def _list_kidney_series(measurement: Measurement) -> list[SeriesMeasurement]:
    return [series for kidney in measurement.present_kidneys if (series := measurement.find_series(kidney))]


def _list_visits(
    measurement: Measurement, other_measurements: Sequence[Measurement], basis: GrowthBasis
) -> list[tuple[Measurement, GrowthPoint]]:
    """Return the earlier studies that are comparable but for their models, then `measurement`; or else nothing."""

    def get_conditions(visit: Measurement) -> tuple[object, ...]:
        reviewed_kidneys = _list_reviewed_kidneys(visit) if basis == GrowthBasis.REVIEWED else []
        return visit.patient_key, visit.modality, visit.absent_kidney, reviewed_kidneys

    if not (last_point := _create_point(measurement, basis)):
        return []
    visits = [
        (other, point)
        for other in other_measurements
        if other.includes_kidneys
        and other.study_uid != measurement.study_uid
        and get_conditions(other) == get_conditions(measurement)
        and (point := _create_point(other, basis))
        and point.study_date < last_point.study_date
    ]
    visits.sort(key=lambda visit: (visit[1].study_date, visit[1].tkv_ml))
    return (
        [*visits, (measurement, last_point)]
        if _spans_min_interval([*(point for _, point in visits), last_point])
        else []
    )


def _spans_min_interval(points: Sequence[GrowthPoint]) -> bool:
    return (points[-1].study_date - points[0].study_date).days >= MIN_INTERVAL_DAYS


def _list_points(
    measurement: Measurement,
    other_measurements: Sequence[Measurement],
    basis: GrowthBasis,
    remeasurements: Sequence[Remeasurement],
) -> list[GrowthPoint]:
    """Return the points that are from the same models as the last, where `remeasurements` replace stored volumes."""
    replacements = {item.fingerprint: item for item in remeasurements}
    points_with_models = []
    for visit, point in _list_visits(measurement, other_measurements, basis):
        reviewed_kidneys = _list_reviewed_kidneys(visit) if basis == GrowthBasis.REVIEWED else []
        models, volumes_ml, is_remeasured = [], [], False
        for kidney, series in zip(visit.present_kidneys, _list_kidney_series(visit), strict=True):
            if (item := replacements.get(series.fingerprint)) and kidney in item.volumes_ml:
                models.append(item.model)
                volumes_ml.append(item.volumes_ml[kidney])
                is_remeasured = True
            elif kidney not in reviewed_kidneys:
                models.append(series.model)
                volumes_ml.append(series.organs[kidney].automatic_ml or 0)
        changes = {"tkv_ml": sum(volumes_ml), "is_remeasured": True} if is_remeasured else {}
        points_with_models.append((point.model_copy(update=changes), models))
    points = [point for point, models in points_with_models if models == points_with_models[-1][1]]
    return points if points and _spans_min_interval(points) else []


def _create_point(measurement: Measurement, basis: GrowthBasis) -> GrowthPoint | None:
    kidneys, tkv_ml = measurement.present_kidneys, measurement.tkv_ml
    if not measurement.study_date or not tkv_ml or measurement.has_low_confidence(*kidneys):
        return None
    if basis == GrowthBasis.REVIEWED:
        volumes = [tkv_ml if _list_reviewed_kidneys(measurement) else None]
    else:
        volumes = [measurement.organs[kidney].automatic_ml for kidney in kidneys]
    if None in volumes:
        return None
    return GrowthPoint(
        study_date=measurement.study_date,
        tkv_ml=sum(filter(None, volumes)),
        reported_tkv_ml=tkv_ml,
        interval_fraction=measurement.compute_interval_fraction(*kidneys) or DEFAULT_INTERVAL_FRACTION,
    )
