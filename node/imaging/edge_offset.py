"""Measures the distance of an organ's boundary from the half-intensity edge of a CT image.

The edge is measured in the slice plane, along profiles that cross from the organ into fat.
"""

import numpy as np
from scipy import ndimage

from node.imaging.grid import BoolArray, BoundingBox, Float32Array, Float64Array
from node.imaging.mask import compute_bounding_box

PROFILE_STEP_MM = 0.25
PROFILE_POSITIONS_MM = np.arange(-4, 8.01, PROFILE_STEP_MM)  # along the outward normal, from a boundary pixel's center
ORGAN_SAMPLES, FAT_SAMPLES = slice(None, 6), slice(-12, None)  # the two ends of a profile
FAT_RANGE_HU, MIN_ORGAN_HU = (-124, -55), 15
MIN_PROFILE_COUNT = 30
MAX_SLICE_COUNT = 32
NORMAL_SIGMA_MM = 2
CROP_MARGIN_MM = 16

type PixelSpacing = tuple[float, float]


def measure_boundary_offset_mm(values_hu: Float32Array, mask: BoolArray, spacing_mm: PixelSpacing) -> float | None:
    """Return the median distance of the boundary of `mask` outside the half-intensity edge of `values_hu`.

    `spacing_mm` is the pixel spacing. Return `None` if fewer than `MIN_PROFILE_COUNT` profiles end in fat.
    """
    if not (box := compute_profile_box(mask, spacing_mm)):
        return None
    offsets_mm = _measure_profile_offsets_mm(values_hu[box], mask[box].astype(np.float32), spacing_mm)
    return float(np.median(offsets_mm)) if len(offsets_mm) >= MIN_PROFILE_COUNT else None


def _measure_profile_offsets_mm(
    values_hu: Float32Array, occupancy: Float32Array, spacing_mm: PixelSpacing
) -> Float64Array:
    """Return the offset along each valid profile of an organ that fills the fraction `occupancy` of each voxel.

    `values_hu` is the image, and `spacing_mm` its pixel spacing.
    """
    areas = occupancy.sum(axis=(1, 2))
    slice_indices = np.flatnonzero(areas >= areas.max() / 2)  # in the others, the surface is oblique to the slice
    return np.concatenate(
        [
            _measure_slice_offsets_mm(values_hu[index], occupancy[index], np.array(spacing_mm))
            for index in slice_indices[:: 1 + len(slice_indices) // MAX_SLICE_COUNT]
        ]
    )


def compute_profile_box(mask: BoolArray, spacing_mm: PixelSpacing) -> BoundingBox | None:
    """Return a box around `mask` and its profiles at the pixel spacing `spacing_mm`, or `None` if it is empty."""
    box = compute_bounding_box(mask)
    margins = (0, *(round(CROP_MARGIN_MM / pixel_mm) for pixel_mm in spacing_mm))
    return box and tuple(
        slice(max(0, span.start - margin), span.stop + margin) for span, margin in zip(box, margins, strict=True)
    )


def _measure_slice_offsets_mm(
    values_hu: Float32Array, occupancy: Float32Array, spacing_mm: Float64Array
) -> Float64Array:
    """Return, for each valid profile, the integral of `occupancy` minus that of the organ's intensity fraction."""
    mask = occupancy > 0.5
    points = np.argwhere(mask & ~ndimage.binary_erosion(mask))
    gradients = np.gradient(ndimage.gaussian_filter(occupancy, NORMAL_SIGMA_MM / spacing_mm), *spacing_mm)
    normals = -np.stack(gradients, axis=-1)[*points.T]
    normals /= np.linalg.norm(normals, axis=1, keepdims=True) + 1e-9
    indices = points.T[..., None] + (normals / spacing_mm).T[..., None] * PROFILE_POSITIONS_MM
    profiles_hu, mask_profiles = (ndimage.map_coordinates(image, indices, order=1) for image in (values_hu, occupancy))
    organ_hu, fat_hu = profiles_hu[:, ORGAN_SAMPLES].mean(axis=1), profiles_hu[:, FAT_SAMPLES].mean(axis=1)
    is_valid = (fat_hu > FAT_RANGE_HU[0]) & (fat_hu < FAT_RANGE_HU[1]) & (organ_hu > MIN_ORGAN_HU)
    is_valid &= (mask_profiles[:, 0] > 0.9) & (mask_profiles[:, -1] < 0.1)
    organ_fractions = (profiles_hu - fat_hu[:, None])[is_valid] / (organ_hu - fat_hu)[is_valid, None]
    return (mask_profiles[is_valid] - organ_fractions.clip(0, 1)).sum(axis=1, dtype=np.float64) * PROFILE_STEP_MM
