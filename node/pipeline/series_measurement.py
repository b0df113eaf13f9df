"""Runs the networks on the series that a profile takes, best first, until every organ has a volume, and one more."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from node import __version__
from node.clinical.header_facts import HeaderFacts
from node.clinical.measurement import OrganMeasurement, SeriesMeasurement
from node.core.anatomy import KIDNEYS, StructureKey, get_display_name
from node.core.findings import Flag, FlagCode, Refusal, RefusalCode
from node.imaging.references import SourceImages
from node.imaging.stacks import Stack
from node.imaging.volume_reader import VolumeReader
from node.pipeline.cross_check import flag_disagreements
from node.pipeline.runner import Pipeline
from node.pipeline.tasks import MeasurementTask
from node.quality.assessment import Assessment
from node.quality.breath_hold import check_breath_holds
from node.quality.coverage import check_slice_spacing
from node.results.masks import SegmentationMasks
from node.results.preview import Preview
from node.results.record import SeriesResult
from node.routing.router import Candidate, rank_candidates


@dataclass(frozen=True, eq=False)
class Attempt:
    """The result or the refusal of one candidate."""

    candidate: Candidate
    result: SeriesResult | None = None
    refusal: Refusal | None = None
    is_abdomen: bool = False


def measure_candidates(
    candidates: Sequence[Candidate], organs: list[StructureKey], task: MeasurementTask, pipeline: Pipeline
) -> list[Attempt]:
    """Measure `organs` in `candidates`, which are of one profile, and return the attempts that were needed."""
    attempts: list[Attempt] = []
    pending_organs = set(organs)
    for candidate in rank_candidates(candidates):
        if not pending_organs:
            # A series with a routing flag, such as uncorrected distortion, is expected to differ.
            if organs and not candidate.flags:
                return _cross_check(attempts, _measure_candidate(candidate, organs, task, pipeline))
            continue
        attempts.append(_measure_candidate(candidate, organs, task, pipeline))
        if result := attempts[-1].result:
            pending_organs &= _list_unsettled_organs(result.measurement)
    return attempts


def _cross_check(attempts: list[Attempt], second: Attempt) -> list[Attempt]:
    """Return `attempts` with each disagreement with `second` flagged. `second` itself is never reported."""
    return [
        replace(
            attempt,
            result=replace(
                attempt.result, measurement=flag_disagreements(attempt.result.measurement, second.result.measurement)
            ),
        )
        if attempt.result and second.result
        else attempt
        for attempt in attempts
    ]


def _list_unsettled_organs(series: SeriesMeasurement) -> set[StructureKey]:
    """Return the organs that another series may measure better. The kidneys count as a pair.

    One missing kidney is settled: retrying until some series yields it would select a false positive in a patient who
    has only one.
    """
    missing = {key for key, organ in series.organs.items() if organ.segmented_ml is None}
    if not missing >= set(KIDNEYS):
        missing -= set(KIDNEYS)
    unsettled = missing | {key for key, organ in series.organs.items() if organ.segmented_ml and not organ.volume_ml}
    return unsettled if unsettled.isdisjoint(KIDNEYS) else unsettled | set(KIDNEYS)


def _measure_candidate(
    candidate: Candidate, organs: list[StructureKey], task: MeasurementTask, pipeline: Pipeline
) -> Attempt:
    stack, profile, is_abdomen = candidate.stack, candidate.profile, False
    try:
        reader = VolumeReader.from_stack(stack)
        assessment, field_of_view = pipeline.segment_and_assess(reader, profile, organs)
        is_abdomen = assessment.is_abdomen
        reader.check_decoded()
        spacing_flags = check_slice_spacing(assessment.masks, reader.grid)
        if not is_abdomen:
            raise Refusal(
                RefusalCode.NOT_ABDOMINAL,
                "The images show no kidney and no whole liver. If this is an abdomen, send the complete series.",
            )
        if not assessment.masks:
            organ_names = " or ".join(map(get_display_name, organs))
            raise Refusal(RefusalCode.NOTHING_FOUND, f"The model found no {organ_names}. Segment it with another tool.")
    except Refusal as refusal:
        return Attempt(candidate, refusal=refusal, is_abdomen=is_abdomen)

    model = pipeline.describe_models(profile)
    instances, source = list(dict.fromkeys(frame.instance for frame in stack.frames)), SourceImages.from_stack(stack)
    inputs = [__version__, model, *(task.files[instance.path] for instance in instances)]
    flags = [*assessment.flags, *spacing_flags, *candidate.flags, *_iter_source_flags(stack, source)]
    flags += check_breath_holds(assessment.masks, stack, reader)
    measurement = SeriesMeasurement(
        series=source.series,
        profile=profile.name,
        model=model,
        seen_only_in_simulation=pipeline.get_model_specs(profile)[0].seen_only_in_simulation,
        fingerprint=hashlib.sha256("\n".join(inputs).encode()).hexdigest(),
        slice_count=len(source.slices),
        header=HeaderFacts.from_headers([instance.header for instance in instances]),
        organs={organ: measure_organ(organ, assessment, flags, reader) for organ in organs},
        findings=[flag for flag in flags if not flag.organ],
        is_chosen=source.series.uid == task.series_uid,
    )
    masks = SegmentationMasks(reader.grid, field_of_view, assessment.masks)
    return Attempt(candidate, SeriesResult(measurement, source, masks, Preview.from_reader(reader)), is_abdomen=True)


def measure_organ(
    key: StructureKey, assessment: Assessment, flags: list[Flag], reader: VolumeReader
) -> OrganMeasurement:
    """Return the measurement of the organ `key` in `assessment`, on the grid of `reader`, with its own `flags`."""
    if not (mask := assessment.masks.get(key)):
        return OrganMeasurement()
    return OrganMeasurement.from_network(
        mask.compute_volume_ml(reader.grid),
        [flag for flag in flags if flag.organ == key],
        assessment.interval_fractions.get(key),
    )


def _iter_source_flags(stack: Stack, source: SourceImages) -> Iterator[Flag]:
    if source.is_lossy:
        yield Flag(FlagCode.LOSSY_COMPRESSION, "The images have undergone lossy compression.")
    if len(stack.frames) < stack.series_frame_count:
        suffix = f" ({stack.name})" if stack.name else ""
        message = f"{len(stack.frames)} of the series' {stack.series_frame_count} images were measured{suffix}."
        yield Flag(FlagCode.PART_OF_SERIES, message)
