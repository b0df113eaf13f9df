"""Divides the liver of a result into segments. It needs only the result, so neither the images nor the organ models."""

from collections.abc import Sequence
from dataclasses import replace

from node.clinical.liver_segments import LiverSegments
from node.core.anatomy import LIVER
from node.core.findings import Refusal, RefusalCode
from node.pipeline.liver_segments import attach_segments, has_same_segments
from node.pipeline.publishing import read_preview
from node.pipeline.runner import Pipeline
from node.pipeline.tasks import MeasurementTask, Task
from node.quality.liver_fluid import compute_fluid_fraction
from node.results.record import SeriesResult
from node.results.revision import Revision


def divide_liver(result: SeriesResult, task: Task, pipeline: Pipeline) -> SeriesResult:
    """Return `result` with the segments that the model of `pipeline` gives its liver, if it has one.

    The model reads the stored preview also during a measurement, so that the time of a request does not affect them.
    """
    if not (liver_mask := result.masks.organs.get(LIVER)):
        return result
    if not (preview := result.preview or read_preview(result, task)):
        raise Refusal(
            RefusalCode.NO_IMAGES,
            "The result is from an earlier release and its images have expired. Send the study again, then request "
            "the liver segments.",
        )
    reader = preview.create_reader(result.masks.grid, result.source.series.modality)
    masks, spec = pipeline.divide_liver(reader, liver_mask)
    model, stored = spec.full_name, result.measurement.liver_segments
    if stored and stored.model == model and has_same_segments(masks, result.masks.liver_segments):
        return result
    segments = LiverSegments(
        volumes_ml={},
        model=model,
        seen_only_in_simulation=spec.seen_only_in_simulation,
        training_shares_percent=spec.training_shares_percent,
        validation_errors_points=spec.validation_errors_points,
        fluid_fraction=compute_fluid_fraction(reader, liver_mask),
    )
    return attach_segments(replace(result, preview=preview), segments, masks)


def add_requested_segments(
    results: Sequence[SeriesResult], parent: Revision | None, task: MeasurementTask, pipeline: Pipeline
) -> list[SeriesResult]:
    """Divide the liver among `results`, if it has no segments and `task`, its profile or `parent` asks for them."""
    is_requested = task.liver_segments or bool(parent and parent.measurement.liver_segments)
    profile_names = {profile.name for profile in pipeline.profiles if profile.liver_segments}
    return [
        divide_liver(result, task, pipeline)
        if (is_requested or result.measurement.profile in profile_names)
        and result.preview
        and not result.measurement.liver_segments
        else result
        for result in results
    ]
