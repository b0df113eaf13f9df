"""Segments a volume: preprocessing, prediction, postprocessing and resampling to the source grid."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from node.core.anatomy import LIVER, STRUCTURES, StructureKey
from node.imaging.grid import BoolArray, BoundingBox, Float32Array, Float64Array
from node.imaging.mask import Mask, compute_bounding_box, compute_dice
from node.imaging.volume_reader import VolumeReader
from node.segmentation.connected_components import MARGIN_VOXELS, ComponentSelection, select_component
from node.segmentation.predictor import Predictor, compute_majority_vote
from node.segmentation.statistics import ComponentStatistics, Segmentation

TISSUE_THRESHOLD = 0.15  # in the intensity units of a preprocessed volume
BODY_MARGIN_VOXELS = 4
UNCERTAIN_PROBABILITY_RANGE = (0.15, 0.85)
FAT_THRESHOLD_HU = -40


@torch.no_grad()
def segment_volume(
    reader: VolumeReader, predictors: Sequence[Predictor], organs: Sequence[StructureKey]
) -> Segmentation:
    """Segment `organs` in the volume of `reader`, with masks on its own grid.

    The first of `predictors` determines the preprocessing and the `InferenceOptions`. Probabilities are averaged over
    the predictors that have the organ, so a second predictor also adds adjacent organs that the first lacks.
    """
    spec, options = predictors[0].spec, predictors[0].options
    preprocessed = predictors[0].preprocess_volume(reader)
    resampler, full_volume = preprocessed.resampler, preprocessed.image
    reader.check_values()
    tissue_mask = (full_volume > TISSUE_THRESHOLD).cpu().numpy()
    crop_box = _compute_body_box(tissue_mask, spec.network.stride) if options.crop_to_body else (slice(None),) * 3
    volume, tissue_mask = full_volume[crop_box], tissue_mask[crop_box]

    # For each organ, one (members, z, y, x) tensor per predictor.
    ensemble_probabilities: dict[StructureKey, list[Tensor]] = {}
    for predictor in predictors:
        probabilities = predictor.predict_probabilities(preprocessed.network_input[crop_box])
        for organ, members in zip(predictor.spec.organs, probabilities.unbind(1), strict=True):
            ensemble_probabilities.setdefault(organ, []).append(members)

    image = volume.cpu().numpy()
    min_hu, max_hu = spec.intensity.ct_window_hu
    fat_mask = image < ((FAT_THRESHOLD_HU - min_hu) / (max_hu - min_hu) if reader.modality == "CT" else 0)
    # A network also trained on MR can classify homogeneous dark fat as liver on T2. On CT no organ is that hypodense.
    candidate_mask = _dilate_mask(~fat_mask, 1) if options.exclude_fat else np.ones_like(fat_mask)
    body_centroid = _compute_centroid(tissue_mask)
    spacing_mm = resampler.voxel_spacing_mm
    masks: dict[StructureKey, Mask] = {}
    statistics: dict[StructureKey, ComponentStatistics] = {}
    liver_box, noise_estimates = None, []
    for organ in sorted(ensemble_probabilities, key=list(STRUCTURES).index):  # the kidneys need `liver_box`
        votes = [compute_majority_vote(members) for members in ensemble_probabilities[organ]]
        probability = (votes[0] if len(votes) == 1 else torch.stack(votes).mean(0)).cpu().numpy() * candidate_mask
        selection = select_component(organ, probability > 0.5, spacing_mm, body_centroid[2], liver_box)
        if selection is None:
            continue
        box = selection.bounding_box
        neighborhood = _dilate_mask(selection.selected, MARGIN_VOXELS - 1)
        component_probability = probability[box] * (neighborhood & ~selection.dropped)
        member_masks = [
            member_mask
            for members in ensemble_probabilities[organ]
            for member_mask in (members[:, *box] > 0.5).cpu().numpy() & neighborhood
        ]
        statistics[organ] = _compute_statistics(
            selection, component_probability, member_masks, image[box], fat_mask[box], body_centroid, spacing_mm
        )
        noise_estimates.append(_estimate_noise(image[box], selection.selected))
        if organ == LIVER:
            liver_box = box
        if organ in organs:
            full_probability = torch.zeros_like(full_volume)
            full_probability[crop_box][box] = torch.from_numpy(component_probability)
            mask = resampler.resample_to_source_mask(full_probability, spec.preserve_volume)
            if mask := mask and _subtract_masks(mask, masks.values()):  # thresholds below 0.5 can overlap
                masks[organ] = mask
    return Segmentation(masks, statistics, min(noise_estimates, default=0), spec.interval)


def _subtract_masks(mask: Mask, other_masks: Iterable[Mask]) -> Mask | None:
    """Return `mask` without the voxels of `other_masks`. The voxels of `mask` are modified in place."""
    for other in other_masks:
        own_view, other_view = mask.get_overlapping_views(other)
        own_view &= ~other_view
    return Mask.from_voxels(mask.voxels, mask.start_index)


def _compute_body_box(tissue_mask: BoolArray, stride: int) -> BoundingBox:
    """Return the body's bounding box, aligned to the network's `stride` so that cropping does not shift results.

    The air around the patient is half of a CT volume. Erosion removes the patient table.
    """
    eroded = tissue_mask[:-2:2, :-2:2, :-2:2] & tissue_mask[2::2, 2::2, 2::2] & tissue_mask[1:-1:2, 1:-1:2, 1:-1:2]
    box = compute_bounding_box(eroded) or (slice(0, max(tissue_mask.shape)),) * 3
    return tuple(
        slice(
            max(0, 2 * span.start - BODY_MARGIN_VOXELS) // stride * stride,
            -(-(2 * span.stop + BODY_MARGIN_VOXELS) // stride) * stride,
        )
        for span in box
    )


def _dilate_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Dilate `mask` by `radius` voxels along each axis. Shifted copies are much faster than scipy's filter."""
    dilated = mask.copy()
    for axis, _ in product(range(3), range(radius)):
        view = np.moveaxis(dilated, axis, 0)
        view[1:] |= view[:-1].copy(order="K")
        view[:-1] |= view[1:].copy(order="K")
    return dilated


def _compute_centroid(mask: BoolArray) -> Float64Array:
    projection = mask.sum(axis=0, dtype=np.int32)
    slice_counts = np.array([np.count_nonzero(mask_slice) for mask_slice in mask])
    axis_counts = (slice_counts, projection.sum(axis=1), projection.sum(axis=0))
    return np.array([np.arange(len(counts)) @ counts / max(1, counts.sum()) for counts in axis_counts])


def _compute_statistics(
    selection: ComponentSelection,
    probability: Float32Array,
    member_masks: list[BoolArray],
    image: Float32Array,
    fat_mask: BoolArray,
    body_centroid: Float64Array,
    voxel_spacing_mm: Float64Array,
) -> ComponentStatistics:
    voxel_count = np.count_nonzero(selection.selected)
    centroid = _compute_centroid(selection.selected) + [span.start for span in selection.bounding_box]
    superior_mm, posterior_mm, left_mm = (centroid - body_centroid) * voxel_spacing_mm
    min_dice = min(
        compute_dice(np.count_nonzero(member_mask & selection.selected), np.count_nonzero(member_mask), voxel_count)
        for member_mask in member_masks
    )
    return ComponentStatistics(
        volume_ml=voxel_count * voxel_spacing_mm.prod() / 1000,
        superior_mm=superior_mm,
        posterior_mm=posterior_mm,
        left_mm=left_mm,
        uncertainty=np.count_nonzero(_find_uncertain_voxels(probability)) / voxel_count,
        disagreement=1 - min_dice if len(member_masks) > 1 else 0,
        dropped_ml=sum(selection.dropped_volumes_ml),
        largest_dropped_ml=max(selection.dropped_volumes_ml, default=0),
        fat_fraction=np.count_nonzero(fat_mask & selection.selected) / voxel_count,
        surface_area_mm2=_compute_surface_area_mm2(probability, voxel_spacing_mm),
        median_intensity=float(np.median(image[selection.selected])),
    )


def _compute_surface_area_mm2(probability: Float32Array, voxel_spacing_mm: Float64Array) -> float:
    """Integrate the gradient magnitude of `probability`, which gives the mean area of its isosurfaces."""
    gradients = np.gradient(probability, *voxel_spacing_mm.tolist())
    return float(np.sqrt(sum(gradient**2 for gradient in gradients)).sum() * voxel_spacing_mm.prod())


def _find_uncertain_voxels(probability: Float32Array) -> BoolArray:
    """Return the voxels whose `probability` is within `UNCERTAIN_PROBABILITY_RANGE`, except on sharp borders.

    A voxel adjacent to both foreground and background is a partial volume, and a small organ has many of those.
    """
    lower, upper = UNCERTAIN_PROBABILITY_RANGE
    background, foreground = probability <= lower, probability >= upper
    return ~(background | foreground | (_dilate_mask(background, 1) & _dilate_mask(foreground, 1)))


def _estimate_noise(image: Float32Array, mask: BoolArray) -> float:
    """Return the median absolute difference of adjacent voxels in `mask`, which is insensitive to anatomy."""
    return float(np.median(np.abs(np.diff(image, axis=2))[mask[:, :, 1:]]))
