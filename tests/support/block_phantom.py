"""A tiny CT of box-shaped organs, and a pipeline that segments it with thresholds instead of a network."""

from functools import cached_property
from types import SimpleNamespace

import numpy as np

from node.demo.dicom_writer import create_images
from node.demo.phantom import create_axial_grid
from node.imaging.field_of_view import FieldOfView
from node.imaging.mask import Mask
from node.pipeline.runner import Pipeline
from node.quality.assessment import Assessment
from node.quality.coverage import check_truncation
from node.segmentation.model_spec import find_model_directory, read_model_spec
from tests.support.liver_segments import FAKE_SPEC, divide_into_stripes

SLICE_COUNT = 10
PARTIAL_SLICE_COUNT = 7  # truncates the liver, but not the kidneys
GRID = create_axial_grid(32, SLICE_COUNT, length_mm=10 * SLICE_COUNT)
INTENSITIES_HU = {"liver": 100, "right_kidney": 150, "left_kidney": 200}
ORGAN_ORIGINS = {"liver": (4, 3, 3), "right_kidney": (1, 16, 3), "left_kidney": (1, 16, 18)}
MIN_ORGAN_WIDTH = 8  # in rows and in columns


def create_block_masks(extra_row_count):
    """Return the dense mask of each organ. The kidneys have `extra_row_count` more rows than `MIN_ORGAN_WIDTH`."""
    masks = {}
    for organ, origin in ORGAN_ORIGINS.items():
        shape = (5, 10, 24) if organ == "liver" else (3, MIN_ORGAN_WIDTH + extra_row_count, MIN_ORGAN_WIDTH)
        masks[organ] = np.zeros(GRID.shape, bool)
        masks[organ][tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))] = True
    return masks


def create_block_images(masks, **attributes):
    """Create the series that shows `masks`, with `attributes`. Its background varies, or it would count as padding."""
    values = np.indices(GRID.shape)[2] % 2 + sum(INTENSITIES_HU[organ] * mask for organ, mask in masks.items())
    return list(create_images(values, GRID, **attributes))


class ThresholdPipeline(Pipeline):
    """The real pipeline, except for its networks."""

    @cached_property
    def model_cache(self):
        """A stand-in that only names the models."""
        names = {name for profile in self.profiles for name in profile.model_names}
        predictors = {name: SimpleNamespace(spec=read_model_spec(find_model_directory(name, None))) for name in names}
        return SimpleNamespace(get_predictors=lambda names: [predictors[name] for name in names])

    def divide_liver(self, reader, liver_mask):
        """Divide `liver_mask` into stripes, whatever `reader` shows."""
        return divide_into_stripes(liver_mask), FAKE_SPEC

    def segment_and_assess(self, reader, profile, organs):
        """Select the voxels of `reader` that have the intensity of each of `organs`, and check them for truncation."""
        values = np.stack(list(reader.iter_slices()))
        masks = {organ: mask for organ in organs if (mask := Mask.from_voxels(abs(values - INTENSITIES_HU[organ]) < 9))}
        field_of_view = FieldOfView.from_preview(reader.preview, reader.strides)
        return Assessment(masks, check_truncation(masks, reader.grid, field_of_view), True, {}), field_of_view
