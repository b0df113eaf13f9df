"""The pipeline's entry point: holds the profiles and the models, and dispatches tasks."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from node.core.anatomy import LIVER, REPORTED_ORGANS, StructureKey
from node.core.errors import UsageError
from node.core.findings import Refusal
from node.core.runtime import pause_garbage_collection
from node.imaging.field_of_view import FieldOfView
from node.imaging.mask import Mask
from node.imaging.volume_reader import VolumeReader
from node.pipeline.tasks import (
    AmendmentTask,
    CorrectionTask,
    MeasurementTask,
    PipelineConfig,
    RevertTask,
    Task,
    UpdateTask,
)
from node.quality.assessment import Assessment, assess_segmentation
from node.results.outcome import Outcome, RefusedOutcome, list_outcomes
from node.results.revision import Revision
from node.routing.profiles import Profile, find_profile_files, load_profiles
from node.segmentation.liver_segments.spec import DEFAULT_MODEL_NAME, LiverSegmentsSpec, read_liver_segments_spec
from node.segmentation.model_spec import ModelSpec, find_model_directory, read_model_spec

if TYPE_CHECKING:
    from node.segmentation.model_cache import ModelCache


class Pipeline:
    """Runs tasks in the calling process."""

    def __init__(self, config: PipelineConfig, reference_mode: bool = False) -> None:
        """Load the profiles of `config`. `reference_mode` turns off the inference optimizations."""
        self.config, self._reference_mode = config, reference_mode
        self.get_concurrency = lambda: 1  # the number of pipelines that share the cores
        self.profiles = load_validated_profiles(config.profiles_dir, config.models_dir)

    @cached_property
    def model_cache(self) -> ModelCache:
        """Created on first use: importing torch takes a second, and a refusal based on headers does not need it."""
        with pause_garbage_collection():
            from node.segmentation.model_cache import ModelCache

        return ModelCache(self.config.device, self.config.models_dir, self._reference_mode)

    def warm_up(self) -> None:
        """Load the models of every profile and run each once."""
        self.model_cache.warm_up(sorted({name for profile in self.profiles for name in profile.model_names}))

    def run_task(self, task: Task) -> list[Outcome]:
        """Run `task`, write its results, and return an outcome for every series that it applies to."""
        # These import highdicom, which a parent process that only validates profiles does not need.
        from node.pipeline.amendment import apply_amendment, apply_update
        from node.pipeline.correction import apply_correction
        from node.pipeline.measure import measure_study
        from node.pipeline.revert import apply_revert

        match task:
            case MeasurementTask():
                return measure_study(task, self)
            case CorrectionTask():
                return apply_correction(task, self.config)
            case AmendmentTask():
                return _list_revision_outcomes(task, lambda: apply_amendment(task, self))
            case RevertTask():
                return _list_revision_outcomes(task, lambda: apply_revert(task, self.config))
            case UpdateTask():
                return _list_revision_outcomes(task, lambda: apply_update(task, self))
        raise TypeError(f"task has the unsupported type {type(task).__name__}")

    def get_model_specs(self, profile: Profile) -> list[ModelSpec]:
        """Return the specs of the models of `profile`, as they were when those were loaded."""
        return [predictor.spec for predictor in self.model_cache.get_predictors(profile.model_names)]

    def describe_models(self, profile: Profile) -> str:
        """Return the names and releases of the models of `profile`, as a result records them."""
        return " with ".join(spec.full_name for spec in self.get_model_specs(profile))

    def segment_and_assess(
        self, reader: VolumeReader, profile: Profile, organs: list[StructureKey]
    ) -> tuple[Assessment, FieldOfView]:
        """Segment `organs` in `reader` with the models of `profile`, and run the quality checks.

        Evaluation also calls this, so that it scores the masks that the node would report.
        """
        model_cache = self.model_cache  # imports torch
        from node.segmentation.threads import share_threads

        share_threads(self.get_concurrency())
        segmentation = model_cache.segment_volume(reader, profile.model_names, organs)
        field_of_view = FieldOfView.from_preview(reader.preview, reader.strides)
        confidence_limits = self.get_model_specs(profile)[0].confidence
        return assess_segmentation(segmentation, organs, reader, field_of_view, confidence_limits), field_of_view

    def divide_liver(
        self, reader: VolumeReader, liver_mask: Mask
    ) -> tuple[dict[StructureKey, Mask], LiverSegmentsSpec]:
        """Return the Couinaud segments of `liver_mask` in the preview of `reader`, and the spec of their model."""
        predictor = self.model_cache.get_segments_predictor()
        return predictor.divide_liver(reader, liver_mask), predictor.spec


def _list_revision_outcomes(
    task: AmendmentTask | RevertTask | UpdateTask, issue_revision: Callable[[], Revision]
) -> list[Outcome]:
    """Return the outcomes of `issue_revision` or, if it refuses, its refusal for each series of the task's history."""
    try:
        return list_outcomes(issue_revision())
    except Refusal as refusal:
        return [
            RefusedOutcome(series.series, refusal, task.history_key.patient_key, series.profile)
            for revision in task.get_history(task.history_key)[-1:]
            for series in revision.measurement.series
        ]


def load_validated_profiles(
    profiles_directory: Path | None = None, models_directory: Path | None = None
) -> list[Profile]:
    """Load the bundled profiles and those in `profiles_directory`, and check them against their models.

    A model is bundled or in `models_directory`. Raise `UsageError`, naming the profile's file, on a mismatch.
    """
    profiles = load_profiles(profiles_directory)
    for profile in profiles:
        try:
            _check_profile_models(profile, models_directory)
        except UsageError as error:
            raise UsageError(f"{find_profile_files(profiles_directory)[profile.name]}: {error}") from error
    return profiles


def _check_profile_models(profile: Profile, models_directory: Path | None) -> None:
    specs = []
    for key, model_name in zip(("model", "second_opinion"), profile.model_names, strict=False):
        try:
            specs.append(read_model_spec(find_model_directory(model_name, models_directory)))
        except UsageError as error:
            raise UsageError(f"{key}: {error}") from error
    if unsupported_organs := set(profile.organs) - (set(specs[0].organs) & set(REPORTED_ORGANS)):
        raise UsageError(f"organs: the model '{profile.model}' cannot report {', '.join(sorted(unsupported_organs))}.")
    if profile.liver_segments:
        if LIVER not in profile.organs:
            raise UsageError("liver_segments: organs must include the liver.")
        read_liver_segments_spec(find_model_directory(DEFAULT_MODEL_NAME, models_directory))
    if (specs[0].spacing_mm, specs[0].intensity) != (specs[-1].spacing_mm, specs[-1].intensity):
        raise UsageError(
            f"second_opinion: the models '{profile.model}' and '{profile.second_opinion}' must have the same "
            "spacing_mm and intensity rule."
        )
