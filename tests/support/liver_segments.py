"""A stand-in for the liver segments model on block phantoms, and a viewer that edits the SEG of the segments."""

import copy
from types import SimpleNamespace

import numpy as np

from node.core.anatomy import LIVER_SEGMENTS
from node.imaging.mask import Mask
from node.reporting.sop_common import create_dataset
from tests.support.seg_editing import create_viewer_seg

COLUMNS_PER_SEGMENT = 3  # of the 24 of a block phantom's liver
FAKE_SPEC = SimpleNamespace(
    full_name="stripes 1",
    seen_only_in_simulation=["MR"],
    training_shares_percent=[[10, 10, 10, 10, 15, 15, 15, 15], [15, 15, 15, 15, 10, 10, 10, 10]],
    validation_errors_points=[[0, 1, 1, 0, -2, 0, 0, 0], [0, 0, 0, -4, 0, 0, 0, 4]],
)


def divide_into_stripes(liver_mask):
    """Return eight segments of `liver_mask`, each of which is `COLUMNS_PER_SEGMENT` columns wide."""
    stripe_indices = np.indices(liver_mask.voxels.shape)[2] // COLUMNS_PER_SEGMENT
    masks = {
        key: Mask.from_voxels(liver_mask.voxels & (stripe_indices.clip(max=7) == index), liver_mask.start_index)
        for index, key in enumerate(LIVER_SEGMENTS)
    }
    return {key: mask for key, mask in masks.items() if mask}


def read_label_map(seg, source_images):
    """Return the SegmentNumber of each voxel of `seg` on `source_images`, and assert that no segments overlap."""
    slice_indices = {image.SOPInstanceUID: index for index, image in enumerate(source_images)}
    labels = np.zeros((len(source_images), seg.Rows, seg.Columns), int)
    for frame, pixels in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array.astype(bool), strict=True):
        source_uid = frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        assert not labels[slice_indices[source_uid]][pixels].any()
        labels[slice_indices[source_uid]][pixels] = frame.SegmentIdentificationSequence[0].ReferencedSegmentNumber
    return labels


def repaint_slice(labels, slice_index, old_number, new_number):
    """Return `labels` with `new_number` instead of `old_number` on the slice `slice_index`."""
    edited_labels = labels.copy()
    edited_labels[slice_index][labels[slice_index] == old_number] = new_number
    return edited_labels


def create_segments_edit(
    labels, source_images, original_seg, kept=("uid", "code", "label"), extra_masks=None, **options
):
    """Save `labels` as a viewer that keeps the identifiers `kept` of `original_seg`, and adds `extra_masks`."""
    masks = {str(number): labels == number for number in range(1, 9)} | (extra_masks or {})
    seg = create_viewer_seg(masks, source_images, **options)
    segments = [segment for segment in seg.SegmentSequence if segment.SegmentNumber]
    for segment, original in zip(segments, original_seg.SegmentSequence, strict=False):
        if "uid" in kept:
            segment.update(create_dataset(TrackingID=original.TrackingID, TrackingUID=original.TrackingUID))
        if "code" in kept:
            segment.SegmentedPropertyTypeCodeSequence = copy.deepcopy(original.SegmentedPropertyTypeCodeSequence)
        if "label" in kept:
            segment.SegmentLabel = original.SegmentLabel
    for segment, label in zip(segments[8:], extra_masks or (), strict=True):
        segment.SegmentLabel = label
    return seg
