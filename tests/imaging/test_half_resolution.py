"""Decoding JPEG 2000 without its finest level: when it is used, and that it changes no result."""

from copy import deepcopy

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from node.imaging.half_resolution import is_half_resolution_sufficient
from node.imaging.stacks import group_into_stacks
from node.imaging.volume_reader import VolumeReader
from tests.support.dicom_factories import read_sorted_images, save_and_read_instances, set_attributes
from tests.support.external_dependencies import get_test_data_path

VOXEL_SPACING_MM = 3


def read_ct_images():
    """Return the images of a real CT with pixels below 1 mm, each with its values in Hounsfield units."""
    images = read_sorted_images(get_test_data_path("series/ct_ge_portal"))
    return [(image, (image.pixel_array + int(image.RescaleIntercept)).clip(-1024)) for image in images]


def compress_image(image, values, transfer_syntax=uid.JPEG2000Lossless, codestream_dtype="i2", **encoder_options):
    """Replace the pixel data of `image` with `values` in `transfer_syntax`, encoded as `codestream_dtype`."""
    image.set_pixel_data(values.astype("i2"), "MONOCHROME2", 16)
    set_attributes([image], RescaleIntercept=0, PixelPaddingValue=None)
    stored_values = values.astype("i2").view(codestream_dtype)
    if transfer_syntax == uid.HTJ2KLossless:
        codestream = imagecodecs.htj2k_encode(stored_values, reversible=True)
    else:
        codestream = imagecodecs.jpeg2k_encode(stored_values, codecformat="j2k", reversible=True, **encoder_options)
    image.PixelData = encapsulate([codestream])
    image["PixelData"].is_undefined_length = True
    image.file_meta.TransferSyntaxUID = transfer_syntax
    return image


def create_stack(images, directory):
    """Save `images` to `directory`, and return their stack."""
    return group_into_stacks(save_and_read_instances(images, directory))[0]


@pytest.fixture(scope="module")
def middle_slices():
    """A function that returns fresh copies of five adjacent slices of the CT, with their values."""
    slices = read_ct_images()[20:25]
    return lambda: [(deepcopy(image), values.copy()) for image, values in slices]


@pytest.mark.parametrize("transfer_syntax", [uid.JPEG2000Lossless, uid.HTJ2KLossless])
def test_half_resolution_is_close_and_full_resolution_is_exact(transfer_syntax, middle_slices, tmp_path):
    slices = middle_slices()
    stack = create_stack([compress_image(image, values, transfer_syntax) for image, values in slices], tmp_path)
    expected_values, reader = np.stack([values for _, values in slices]), VolumeReader.from_stack(stack)
    assert np.array_equal(list(reader.iter_slices()), expected_values)
    assert np.array_equal(list(reader.iter_slices(voxel_spacing_mm=1.5)), expected_values)
    errors = np.stack(list(reader.iter_slices(VOXEL_SPACING_MM))) - expected_values
    assert 0 < np.abs(errors).mean() < 10
    assert abs(errors.mean()) < 1


def test_slice_with_one_level_is_decoded_whole(middle_slices, tmp_path):
    (image, values), *others = middle_slices()
    images = [compress_image(image, values, resolutions=1), *(compress_image(*other) for other in others)]
    assert is_half_resolution_sufficient(stack := create_stack(images, tmp_path), VOXEL_SPACING_MM)
    assert np.array_equal(next(VolumeReader.from_stack(stack).iter_slices(VOXEL_SPACING_MM)), values)


@pytest.mark.parametrize("variant", ["unsigned codestream", "bright padding", "window"])
def test_values_that_do_not_survive_averaging_are_decoded_whole(variant, middle_slices, tmp_path):
    images = []
    for image, values in middle_slices():
        if variant == "bright padding":
            values[:33] = 30000
        values = values.clip(-100, 150) if variant == "window" else values
        images.append(compress_image(image, values, codestream_dtype="u2" if "unsigned" in variant else "i2"))
        if variant == "bright padding":
            image.add_new("PixelPaddingValue", "SS", 30000)
    assert not is_half_resolution_sufficient(create_stack(images, tmp_path), VOXEL_SPACING_MM)


@pytest.mark.parametrize("first_imaged_column", [0, 150, 151])
def test_volumes_and_flags_match_those_of_the_uncompressed_series(first_imaged_column, measure_images):
    slices = read_ct_images()
    for image, values in slices:
        values[:, :first_imaged_column] = -1024
        image.set_pixel_data(values.astype("i2"), "MONOCHROME2", 16)
        set_attributes([image], RescaleIntercept=0, PixelPaddingValue=None)
        image.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        image["PixelData"].is_undefined_length = False
    (expected,) = measure_images([image for image, _ in slices])
    (outcome,) = measure_images([compress_image(image, values) for image, values in slices])
    expected_ml, volumes_ml = expected.revision.derived.volumes_ml, outcome.revision.derived.volumes_ml
    assert (expected_ml["liver"] is None) == (first_imaged_column > 0)
    assert volumes_ml == {
        organ: volume_ml and pytest.approx(volume_ml, rel=0.003, abs=0.5) for organ, volume_ml in expected_ml.items()
    }
