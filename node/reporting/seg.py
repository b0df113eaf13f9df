"""The DICOM Segmentation: BINARY, on the source grid, with a reference to its source image in every frame.

highdicom builds the object from a placeholder slice, and the frames are then filled from each mask's bounding box.
highdicom would require a dense volume, and accepts neither part of an enhanced image nor several enhanced images.
"""

from itertools import batched
from typing import Any

import highdicom as hd
import numpy as np
from pydicom import Dataset, uid

from node.clinical.liver_segments import LiverSegments
from node.clinical.measurement import ReviewStatus, SeriesMeasurement
from node.core.anatomy import LIVER_SEGMENTS, STRUCTURES, get_display_name
from node.imaging.grid import Grid
from node.imaging.mask import Mask
from node.imaging.patient_study_attributes import format_decimal_string, set_attribute_unvalidated
from node.imaging.references import SourceImages
from node.reporting import codes
from node.reporting.segments import format_tracking_id, get_segment_color, get_segment_name
from node.reporting.sop_common import (
    MANUFACTURER,
    build_common_arguments,
    close_frame_index,
    create_dataset,
    create_instance_reference_items,
    create_placeholder_dataset,
    format_long_string,
    format_series_description,
)
from node.reporting.text import WITHDRAWN, get_liver_segment_status, get_status_label
from node.results.masks import SegmentKey
from node.results.outputs import OutputObject
from node.results.record import SeriesResult
from node.results.revision import Revision

FRAMES_PER_BATCH = 8  # every full batch of 1-bit frames then ends on a byte boundary, for any frame size


def build_seg(revision: Revision, result: SeriesResult, uids: OutputObject, keep_empty_frames: bool) -> Dataset:
    """Encode the masks of `result` in `revision` as the SEG `uids`.

    With `keep_empty_frames`, a segment has a frame for every slice.
    """
    masks, series = dict(result.masks.iter_segments()), result.measurement
    seg = _encode_masks(
        dict(enumerate(masks.values(), 1)),
        [_create_segment_description(number, key, series, revision) for number, key in enumerate(masks, 1)],
        result,
        uids,
        keep_empty_frames,
        content_label="VOLUMETRY",
        content_description=f"Organ segmentation, revision {revision.number}, {get_status_label(revision, series)}",
        **build_common_arguments(uids, revision.number, format_series_description("outlines", revision, series)),
    )
    if any(result.masks.regions.values()):
        seg.SegmentsOverlap = "YES"
    elif series.review == ReviewStatus.CORRECTED:
        seg.SegmentsOverlap = "UNDEFINED"
    return seg


def build_liver_segments_seg(
    revision: Revision, result: SeriesResult, segments: LiverSegments, uids: OutputObject, keep_empty_frames: bool
) -> Dataset:
    """Encode the liver `segments` of `result` as `build_seg` does the organs. SegmentNumber is the Couinaud number.

    A segment without voxels is described too, so that the numbers have no gap.
    """
    status, descriptions = get_liver_segment_status(revision), []
    for key in LIVER_SEGMENTS:
        description = hd.seg.SegmentDescription(
            STRUCTURES[key].label,
            get_segment_name(SegmentKey(key)),
            codes.ANATOMICAL_STRUCTURE,
            codes.get_finding(key),
            "SEMIAUTOMATIC" if segments.is_corrected else "AUTOMATIC",
            hd.AlgorithmIdentificationSequence(MANUFACTURER, codes.NEURAL_NETWORK, format_long_string(segments.model)),
            tracking_uid=segments.tracking_uids[key],
            tracking_id=format_tracking_id(SegmentKey(key)),
            display_color=hd.color.CIELabColor.from_rgb(*STRUCTURES[key].color),
        )
        description.SegmentDescription = f"Review status: {status}."
        descriptions.append(description)
    series_description = format_series_description("segments", revision, result.measurement, status)
    return _encode_masks(
        {STRUCTURES[key].label: mask for key, mask in result.masks.liver_segments.items()},
        descriptions,
        result,
        uids,
        keep_empty_frames,
        content_label="LIVER_SEGMENTS",
        content_description=f"Couinaud liver segments, revision {revision.number}, {status}",
        **build_common_arguments(uids, revision.number, series_description),
    )


def _encode_masks(
    masks: dict[int, Mask],
    descriptions: list[hd.seg.SegmentDescription],
    result: SeriesResult,
    uids: OutputObject,
    keep_empty_frames: bool,
    **arguments: Any,
) -> Dataset:
    """Return the SEG of `masks`, by segment number, on the source of `result`. `arguments` are for highdicom."""
    grid = result.masks.grid
    placeholder_labels = np.zeros((1, grid.rows, grid.columns), np.uint8)
    placeholder_labels.flat[0] = 1
    seg = hd.seg.Segmentation(
        [_create_placeholder_slice(result, uids)],
        placeholder_labels,
        hd.seg.SegmentationTypeValues.BINARY,
        descriptions[:1],
        **arguments,
    )
    seg.SegmentSequence = descriptions
    close_frame_index(seg)
    frames = [
        (segment_number, mask, slice_index)
        for segment_number, mask in masks.items()
        for slice_index in (range(grid.shape[0]) if keep_empty_frames else mask.slice_indices)
    ]
    frame_indices = [(segment_number, slice_index) for segment_number, _, slice_index in frames]
    _set_per_frame_functional_groups(seg, frame_indices, grid, result.source)
    _set_shared_functional_groups(seg, sorted({slice_index for _, slice_index in frame_indices}), grid)
    _set_source_references(seg, result.source)
    seg.PixelData = b"".join(
        np.packbits(
            np.stack([mask.get_slice(slice_index, grid) for _, mask, slice_index in batch]), bitorder="little"
        ).tobytes()
        for batch in batched(frames, FRAMES_PER_BATCH, strict=False)
    )
    seg["PixelData"].VR = "OB"
    return seg


def _create_placeholder_slice(result: SeriesResult, uids: OutputObject) -> Dataset:
    grid, header = result.masks.grid, create_placeholder_dataset(uids)
    header.update(
        create_dataset(
            SOPClassUID=uid.CTImageStorage,
            Modality=result.source.series.modality,
            FrameOfReferenceUID=uids.series_uid,
            Rows=grid.rows,
            Columns=grid.columns,
            ImagePositionPatient=[0, 0, 0],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            PixelSpacing=[1, 1],
            SliceThickness=1,
            LossyImageCompression="01" if result.source.is_lossy else "00",
        )
    )
    return header


def _create_segment_description(
    segment_number: int, key: SegmentKey, series: SeriesMeasurement, revision: Revision
) -> hd.seg.SegmentDescription:
    label, review = get_segment_name(key), series.organs[key.organ].review
    if key.region_label is None:
        category, (property_type, laterality) = codes.ANATOMICAL_STRUCTURE, codes.get_site_and_laterality(key.organ)
        label += " (incomplete)" if revision.derived.volumes_ml[key.organ] is None else ""
        is_automatic, comment = review != ReviewStatus.CORRECTED, f"Review status: {review}."
    else:
        category, property_type, laterality = codes.TISSUE, codes.TISSUE, None
        is_automatic, comment = False, f"A region of the {get_display_name(key.organ)}, drawn by a person."
    description = hd.seg.SegmentDescription(
        segment_number,
        format_long_string(label) or "Region",
        category,
        property_type,
        "AUTOMATIC" if is_automatic else "SEMIAUTOMATIC",
        hd.AlgorithmIdentificationSequence(MANUFACTURER, codes.NEURAL_NETWORK, format_long_string(series.model)),
        tracking_uid=series.tracking_uids[str(key)],
        tracking_id=format_tracking_id(key),
        display_color=hd.color.CIELabColor.from_rgb(*get_segment_color(key, revision)),
    )
    description.SegmentDescription = f"{WITHDRAWN}." if series.withdrawal_reason else comment
    if laterality:
        type_item = description.SegmentedPropertyTypeCodeSequence[0]
        type_item.SegmentedPropertyTypeModifierCodeSequence = [hd.sr.CodedConcept.from_code(laterality)]
    return description


def _set_per_frame_functional_groups(
    seg: Dataset, frame_indices: list[tuple[int, int]], grid: Grid, source: SourceImages
) -> None:
    """Replace the placeholder frames of `seg`. `frame_indices` has every frame's segment number and slice index."""
    derivation = seg.PerFrameFunctionalGroupsSequence[0].DerivationImageSequence[0]
    purpose = derivation.SourceImageSequence[0].PurposeOfReferenceCodeSequence
    dimension_indices, derivation_items, position_items = {}, {}, {}
    for dimension_index, slice_index in enumerate(sorted({slice_index for _, slice_index in frame_indices}), 1):
        source_frame = source.slices[slice_index]
        reference = create_dataset(
            ReferencedSOPClassUID=source_frame.sop_class,
            ReferencedSOPInstanceUID=source_frame.sop_instance,
            SpatialLocationsPreserved="YES",
            PurposeOfReferenceCodeSequence=purpose,
            **({"ReferencedFrameNumber": source_frame.frame_number} if source_frame.frame_number else {}),
        )
        dimension_indices[slice_index] = dimension_index
        derivation_items[slice_index] = create_dataset(
            SourceImageSequence=[reference], DerivationCodeSequence=derivation.DerivationCodeSequence
        )
        position_items[slice_index] = create_dataset(
            ImagePositionPatient=list(map(format_decimal_string, grid.origins_mm[slice_index]))
        )
    seg.PerFrameFunctionalGroupsSequence = [
        create_dataset(
            DerivationImageSequence=[derivation_items[slice_index]],
            FrameContentSequence=[
                create_dataset(DimensionIndexValues=[segment_number, dimension_indices[slice_index]])
            ],
            PlanePositionSequence=[position_items[slice_index]],
            SegmentIdentificationSequence=[create_dataset(ReferencedSegmentNumber=segment_number)],
        )
        for segment_number, slice_index in frame_indices
    ]
    seg.NumberOfFrames = len(frame_indices)


def _set_shared_functional_groups(seg: Dataset, slice_indices: list[int], grid: Grid) -> None:
    slice_spacing = format_decimal_string(round(np.median(grid.slice_widths_mm[slice_indices]), 7))
    pixel_measures = create_dataset(
        PixelSpacing=list(map(format_decimal_string, grid.pixel_spacing_mm)),
        SliceThickness=slice_spacing,
        SpacingBetweenSlices=slice_spacing,
    )
    orientation = create_dataset(ImageOrientationPatient=list(map(format_decimal_string, grid.orientation)))
    seg.SharedFunctionalGroupsSequence = [
        create_dataset(PlaneOrientationSequence=[orientation], PixelMeasuresSequence=[pixel_measures])
    ]


def _set_source_references(seg: Dataset, source: SourceImages) -> None:
    set_attribute_unvalidated(seg, "FrameOfReferenceUID", source.frame_of_reference_uid)
    instance_items = create_instance_reference_items(source.slices)
    seg.ReferencedSeriesSequence = [
        create_dataset(SeriesInstanceUID=source.series.uid, ReferencedInstanceSequence=instance_items)
    ]
    del seg.SourceImageSequence
