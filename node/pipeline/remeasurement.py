"""Runs one model on studies that different models measured, or on their stored previews, so that growth continues.

Only the volumes are kept, in the revision whose growth needs them. No mask or report of another study changes.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from node.clinical.measurement import Measurement, Remeasurement, SeriesMeasurement
from node.core.anatomy import KIDNEYS, StructureKey
from node.core.errors import UsageError
from node.core.findings import Refusal
from node.imaging.volume_reader import PREVIEW_SPACING_MM, VolumeReader
from node.pipeline.runner import Pipeline
from node.pipeline.series_measurement import Attempt, measure_organ
from node.pipeline.tasks import Task
from node.results.record import SeriesResult
from node.routing.profiles import Profile
from node.segmentation.model_spec import list_model_directories, read_model_spec

# Nobody sees the new masks, so their volume must be near that of masks that were reported. Boundary conventions
# differ by up to 16% of a polycystic kidney.
MAX_MODEL_DIFFERENCE = 0.2
MAX_PREVIEW_ERROR = 0.01  # a model that needs more detail than a preview has would be biased on those studies


def add_remeasurements(
    measurement: Measurement, attempts: Sequence[Attempt], task: Task, pipeline: Pipeline
) -> Measurement:
    """Return `measurement`, which may come from `attempts`, with the volumes that its growth needs from one model.

    That is its profile's model in `pipeline`, unless another covers more of the patient's studies in `task`.
    """
    record = task.get_patient(measurement.patient_key)
    all_series = record.list_series_of_mixed_models(measurement)
    known_remeasurements = [
        item for revision in record.current_revisions for item in revision.measurement.remeasurements if item.volumes_ml
    ]
    choices: list[tuple[int, list[Remeasurement]]] = []  # each with the count of series that it leaves out
    for profile in _iter_profiles(all_series, pipeline):
        remeasurements = _ModelRun(profile, all_series, attempts, task, pipeline).measure_series(known_remeasurements)
        failed = [item.fingerprint for item in remeasurements if not item.volumes_ml]
        choices.append((len(all_series) if all_series[0].fingerprint in failed else len(failed), remeasurements))
        if not failed:
            break
    _, remeasurements = min(choices, key=lambda choice: choice[0], default=(0, []))
    return measurement.model_copy(update={"remeasurements": remeasurements})


def measure_kidneys(reader: VolumeReader, profile: Profile, pipeline: Pipeline) -> dict[StructureKey, float]:
    """Return the kidney volumes that `profile` in `pipeline` gives with confidence from `reader`."""
    assessment, _ = pipeline.segment_and_assess(reader, profile, profile.organs)
    organs = {kidney: measure_organ(kidney, assessment, assessment.flags, reader) for kidney in KIDNEYS}
    return {kidney: organ.automatic_ml for kidney, organ in organs.items() if organ.automatic_ml}


def _iter_profiles(all_series: Sequence[SeriesMeasurement], pipeline: Pipeline) -> Iterator[Profile]:
    """Yield the profile of the first of `all_series`, then a copy for each other installed model that measured one."""
    profile = next((item for item in pipeline.profiles if all_series and item.name == all_series[0].profile), None)
    if not profile:
        return
    yield profile
    other_models = {series.model for series in all_series} - {pipeline.describe_models(profile)}
    for directory in list_model_directories(pipeline.config.models_dir):
        with suppress(UsageError):  # an unused model that is damaged, or of another kind, must not fail the study
            if (spec := read_model_spec(directory)).full_name in other_models:
                other_models.remove(spec.full_name)
                pipeline.model_cache.get_predictors([str(directory)])
                yield profile.model_copy(update={"model": str(directory), "second_opinion": None})


@dataclass
class _ModelRun:
    """Measures `all_series` with `profile`. A series is among `attempts`, or stored as `task` says."""

    profile: Profile
    all_series: Sequence[SeriesMeasurement]
    attempts: Sequence[Attempt]
    task: Task
    pipeline: Pipeline

    @cached_property
    def model(self) -> str:
        return self.pipeline.describe_models(self.profile)

    def measure_series(self, known_remeasurements: Sequence[Remeasurement]) -> list[Remeasurement]:
        known_volumes = {item.fingerprint: item.volumes_ml for item in known_remeasurements if item.model == self.model}
        return [
            Remeasurement(
                fingerprint=series.fingerprint,
                model=self.model,
                volumes_ml=known_volumes.get(series.fingerprint) or self._measure_again(series),
            )
            for series in self.all_series
            if series.model != self.model
        ]

    def _measure_again(self, series: SeriesMeasurement) -> dict[StructureKey, float]:
        if attempt := self._find_attempt(series):
            return self._measure_within(series, VolumeReader.from_stack(attempt.candidate.stack), MAX_MODEL_DIFFERENCE)
        if (reader := self._create_preview_reader(series)) and self._is_preview_sufficient:
            return self._measure_within(series, reader, MAX_MODEL_DIFFERENCE)
        return {}

    @cached_property
    def _is_preview_sufficient(self) -> bool:
        """Test the model on a series that it has measured itself or, without one, judge by its spacing."""
        for series in self.all_series:
            if series.model == self.model and (reader := self._create_preview_reader(series)):
                return bool(self._measure_within(series, reader, MAX_PREVIEW_ERROR))
        return min(self.pipeline.get_model_specs(self.profile)[0].spacing_mm) >= 2 * PREVIEW_SPACING_MM

    def _find_attempt(self, series: SeriesMeasurement) -> Attempt | None:
        attempts = {attempt.result.measurement.fingerprint: attempt for attempt in self.attempts if attempt.result}
        return attempts.get(series.fingerprint)

    def _create_preview_reader(self, series: SeriesMeasurement) -> VolumeReader | None:
        with suppress(Refusal):  # its files are lost
            attempt = self._find_attempt(series)
            result = (attempt and attempt.result) or SeriesResult.load(series, self.task.results_directory)
            if result.preview:
                return result.preview.create_slice_reader(result.masks.grid, series.series.modality)
        return None

    def _measure_within(
        self, series: SeriesMeasurement, reader: VolumeReader, tolerance: float
    ) -> dict[StructureKey, float]:
        """Return the kidney volumes in `reader`, if their total is within `tolerance` of that in `series`."""
        organs = series.organs
        stored_ml = {key: organ.automatic_ml for key, organ in organs.items() if key in KIDNEYS and organ.automatic_ml}
        with suppress(Refusal, KeyError):  # the image is refused, or a kidney has no confident volume in it
            measured_ml = measure_kidneys(reader, self.profile, self.pipeline)
            volumes_ml = {kidney: measured_ml[kidney] for kidney in stored_ml}
            if abs(sum(volumes_ml.values()) / sum(stored_ml.values()) - 1) <= tolerance:
                return volumes_ml
        return {}
