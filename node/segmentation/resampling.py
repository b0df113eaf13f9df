"""The transform between a stack's source grid and the network's grid: forward for images, inverse for masks.

It has two steps. Separable, anti-aliased interpolation maps the slices to a uniform intermediate grid along the stack's
axes; each slice is interpolated from its true position, which corrects gantry tilt and non-uniform slice spacing. A
rotation then maps the intermediate grid to the patient's axes (z, y, x).
"""

import warnings
from collections.abc import Iterable
from functools import lru_cache
from itertools import permutations, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from node.imaging.grid import Float64Array, Grid
from node.imaging.mask import Mask, compute_bounding_box
from node.segmentation.probability_map import HALF_LEVEL, MAX_LEVEL, ProbabilityMap

# Training augments with larger rotations than this, so correcting a smaller one would only add blur.
NEGLIGIBLE_ROTATION_DEGREES = 5
SHIFT_STEPS_PER_PIXEL = 10  # slices whose in-plane shifts round to the same step use the same interpolation weights


def compute_interpolation_weights(source_mm: Float64Array, target_mm: Float64Array) -> Float64Array:
    """Return the (target, source) matrix that interpolates samples at `source_mm` to the positions `target_mm`.

    Interpolation is linear, widened to a triangle filter where the target is coarser. The rows of targets outside the
    source's extent are zero.
    """
    before, after = _compute_adjacent_spacings(source_mm)
    target_spacing = np.minimum(*_compute_adjacent_spacings(target_mm))[:, None]
    distance = target_mm[:, None] - source_mm
    radius = np.maximum(np.where(distance < 0, before, after), target_spacing)
    weights = np.maximum(0, 1 - np.abs(distance) / radius) * np.minimum((before + after) / 2, target_spacing)
    covered = (target_mm >= source_mm[0] - before[0] / 2 - 1e-3) & (target_mm <= source_mm[-1] + after[-1] / 2 + 1e-3)
    return weights * (covered / np.maximum(weights.sum(axis=1), 1e-12))[:, None]


def _compute_adjacent_spacings(positions: Float64Array) -> tuple[Float64Array, Float64Array]:
    """Return the distance from each of `positions` to the previous one, and to the next one."""
    spacings = np.diff(positions)
    return np.r_[spacings[0], spacings], np.r_[spacings, spacings[-1]]


def _compute_voxel_centers(start: float, end: float, spacing: float) -> Float64Array:
    voxel_count = max(2, round((end - start) / spacing))
    return start + (np.arange(voxel_count) + 0.5) * (end - start) / voxel_count


class Resampler:
    """Resamples between the source `grid` and a (z, y, x) grid with approximately `spacing_mm`, on `device`.

    `shape` and `voxel_spacing_mm` describe the (z, y, x) grid.
    """

    def __init__(self, grid: Grid, spacing_mm: tuple[float, ...], device: torch.device) -> None:
        self.grid, self.device = grid, device
        pixel_spacing_mm = np.array(grid.pixel_spacing_mm)
        in_plane_origins_mm = grid.aligned_origins_mm[:, 1:]
        shifts = (in_plane_origins_mm - in_plane_origins_mm[0]) / pixel_spacing_mm
        self._shifts = np.round(shifts * SHIFT_STEPS_PER_PIXEL) / SHIFT_STEPS_PER_PIXEL
        in_plane_min_mm = in_plane_origins_mm[0] + (self._shifts.min(axis=0) - 0.5) * pixel_spacing_mm
        in_plane_max_mm = in_plane_origins_mm[0] + (self._shifts.max(axis=0) + grid.shape[1:] - 0.5) * pixel_spacing_mm
        min_mm = np.r_[grid.offsets_mm[0] - grid.slice_spacings_mm[0] / 2, in_plane_min_mm]
        max_mm = np.r_[grid.offsets_mm[-1] + grid.slice_spacings_mm[-1] / 2, in_plane_max_mm]
        to_patient = grid.axes.T[::-1]  # rows z, y, x; a column for each of the stack's axes
        self._axis_order = max(permutations(range(3)), key=lambda order: np.abs(to_patient[range(3), order]).sum())
        self._centers_mm = [
            _compute_voxel_centers(min_mm[axis], max_mm[axis], spacing_mm[self._axis_order.index(axis)])
            for axis in range(3)
        ]
        self._get_in_plane_weights = lru_cache(maxsize=8)(self._compute_in_plane_weights)

        min_cosine = np.abs(to_patient).max(axis=1).min()
        self._is_axis_aligned = bool(min_cosine > np.cos(np.radians(NEGLIGIBLE_ROTATION_DEGREES)))
        self._flipped_axes = [axis for axis in range(3) if to_patient[axis, self._axis_order[axis]] < 0]
        if self._is_axis_aligned:
            ordered_centers_mm = [self._centers_mm[axis] for axis in self._axis_order]
            self.shape = tuple(map(len, ordered_centers_mm))
            self.voxel_spacing_mm = np.array([centers[1] - centers[0] for centers in ordered_centers_mm])
            return
        corners_mm = np.array(list(product(*zip(min_mm, max_mm, strict=True)))) @ to_patient.T
        extent_mm = np.ptp(corners_mm, axis=0)
        self.shape = tuple(round(size) for size in extent_mm / spacing_mm)
        self.voxel_spacing_mm = extent_mm / self.shape
        # Both grids have the same center, so this matrix alone maps between their normalized (-1..1) coordinates.
        self._rotation = to_patient * (max_mm - min_mm) / extent_mm[:, None]

    def resample_slice(self, slice_index: int, pixels: Tensor) -> Tensor:
        """Resample `pixels`, the source slice at `slice_index`, in-plane. Voxels outside the slice are zero."""
        row_weights, column_weights = (
            self._get_in_plane_weights(axis, self._shifts[slice_index, axis - 1], False) for axis in (1, 2)
        )
        return (column_weights @ (row_weights @ pixels).T.contiguous()).T

    def resample_volume(self, resampled_slices: Iterable[Tensor]) -> Tensor:
        """Return the (z, y, x) volume, given `resampled_slices`: the result of `resample_slice` for every slice."""
        # One allocation: thousands of small tensors between full-size ones would fragment the heap by gigabytes.
        stacked = torch.empty((self.grid.shape[0], *map(len, self._centers_mm[1:])), device=self.device)
        for destination, resampled_slice in zip(stacked, resampled_slices, strict=True):
            destination.copy_(resampled_slice)
        slice_weights = self._compute_axis_weights(0, self.grid.offsets_mm, inverse=False)
        volume = torch.tensordot(self._to_tensor(slice_weights), stacked, 1)
        if self._is_axis_aligned:
            return volume.permute(self._axis_order).flip(self._flipped_axes).contiguous()
        return _rotate_volume(volume, np.linalg.inv(self._rotation), self.shape)

    def resample_to_source_mask(self, probability: Tensor, preserve_volume: bool = False) -> Mask | None:
        """Resample a (z, y, x) `probability` to the source grid and threshold it. Return `None` if the mask is empty.

        The threshold is 0.5 or, with `preserve_volume`, such that the mask's volume is the integral of `probability`.
        """
        if not (probability_map := self._resample_to_source(probability)):
            return None
        level = probability_map.find_volume_preserving_level() if preserve_volume else HALF_LEVEL
        return probability_map.create_mask(level)

    def _resample_to_source(self, probability: Tensor) -> ProbabilityMap | None:
        """Resample the bounding box of a (z, y, x) `probability` to the source grid. Return `None` if it is empty."""
        if self._is_axis_aligned:
            volume = probability.flip(self._flipped_axes).permute([self._axis_order.index(axis) for axis in range(3)])
        else:
            volume = _rotate_volume(probability, self._rotation, tuple(map(len, self._centers_mm)))
        box = compute_bounding_box((volume > 0).cpu().numpy())
        if box is None:
            return None
        slice_weights = self._compute_axis_weights(0, self.grid.offsets_mm, inverse=True)[:, box[0]]
        slice_indices = np.flatnonzero(slice_weights.any(axis=1))
        if not len(slice_indices):
            return None
        slices = torch.tensordot(self._to_tensor(slice_weights[slice_indices]), volume[box], 1)
        rows, columns = (self._compute_source_span(axis, box[axis], slice_indices) for axis in (1, 2))
        first_index = int(slice_indices[0])
        slice_count = slice_indices[-1] + 1 - first_index
        shape = (int(slice_count), rows.stop - rows.start, columns.stop - columns.start)
        quantized = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        for index, slice_probability in zip(slice_indices, slices.clamp_(0, 1), strict=True):
            row_weights = self._get_in_plane_weights(1, self._shifts[index, 0], True)[rows, box[1]]
            column_weights = self._get_in_plane_weights(2, self._shifts[index, 1], True)[columns, box[2]]
            quantized[index - first_index] = (
                (row_weights @ slice_probability @ column_weights.T).mul_(MAX_LEVEL).ceil_()
            )
        integral_mm3 = volume[box].sum() * np.prod([centers[1] - centers[0] for centers in self._centers_mm])
        start_index = (first_index, rows.start, columns.start)
        return ProbabilityMap(self.grid, start_index, quantized.cpu().numpy(), float(integral_mm3))

    def _compute_source_span(self, axis: int, span: slice, slice_indices: NDArray[np.intp]) -> slice:
        """Return the source rows or columns that `span` of the intermediate grid affects on any of `slice_indices`."""
        centers_mm, shifts = self._centers_mm[axis], self._shifts[slice_indices, axis - 1]
        bounds_mm = centers_mm[[span.start, span.stop - 1]] + np.array([-1, 1]) * (centers_mm[1] - centers_mm[0])
        first, last = (bounds_mm - self.grid.aligned_origins_mm[0, axis]) / self.grid.pixel_spacing_mm[axis - 1]
        size = self.grid.shape[axis]
        return slice(int(np.clip(first - shifts.max(), 0, size)), int(np.clip(last - shifts.min() + 2, 0, size)))

    def _compute_in_plane_weights(self, axis: int, shift: float, inverse: bool) -> Tensor:
        grid = self.grid
        offsets_mm = (shift + np.arange(grid.shape[axis])) * grid.pixel_spacing_mm[axis - 1]
        source_mm = grid.aligned_origins_mm[0, axis] + offsets_mm
        weights = self._to_tensor(self._compute_axis_weights(axis, source_mm, inverse))
        if inverse or self.device.type != "cpu":
            return weights
        # Each target depends on a few source pixels, so on a CPU a sparse matrix downsamples five times as fast.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta state", UserWarning)
            return weights.to_sparse_csr()

    def _compute_axis_weights(self, axis: int, source_mm: Float64Array, inverse: bool) -> Float64Array:
        if inverse:
            return compute_interpolation_weights(self._centers_mm[axis], source_mm)
        return compute_interpolation_weights(source_mm, self._centers_mm[axis])

    def _to_tensor(self, weights: Float64Array) -> Tensor:
        return torch.as_tensor(weights, dtype=torch.float32, device=self.device)


def _rotate_volume(volume: Tensor, output_to_input: Float64Array, shape: tuple[int, ...]) -> Tensor:
    matrix = volume.new_tensor(np.c_[output_to_input[::-1, ::-1], np.zeros(3)])  # torch orders coordinates (x, y, z)
    points = functional.affine_grid(matrix[None], [1, 1, *shape], align_corners=False)
    inside = (points.abs() <= 1).all(dim=-1)[0]
    return functional.grid_sample(volume[None, None], points, padding_mode="border", align_corners=False)[0, 0] * inside
