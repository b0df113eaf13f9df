"""Decodes the pixel data of one frame and applies the modality rescale."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from io import BytesIO
from typing import BinaryIO

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.pixels import apply_modality_lut, as_pixel_options, get_decoder

from node.imaging import imagecodecs_plugin
from node.imaging.frames import Frame
from node.imaging.grid import Float32Array
from node.imaging.instances import PIXEL_DATA_TAG, Instance
from node.imaging.limits import get_frame_count

MIN_HU = -1024.0

UNCOMPRESSED_SYNTAXES = (
    uid.ExplicitVRLittleEndian,
    uid.ImplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.ExplicitVRBigEndian,
)
# Every transfer syntax has an explicit decoder plugin, so that results do not depend on which others are installed.
LOSSLESS_SYNTAXES = dict.fromkeys(UNCOMPRESSED_SYNTAXES, "") | {
    uid.RLELossless: "pydicom",
    uid.JPEGLossless: imagecodecs_plugin.PLUGIN_NAME,
    uid.JPEGLosslessSV1: imagecodecs_plugin.PLUGIN_NAME,
    uid.JPEGLSLossless: imagecodecs_plugin.PLUGIN_NAME,
    uid.JPEG2000Lossless: imagecodecs_plugin.PLUGIN_NAME,
    uid.HTJ2KLossless: imagecodecs_plugin.PLUGIN_NAME,
    uid.HTJ2KLosslessRPCL: imagecodecs_plugin.PLUGIN_NAME,
}
LOSSY_SYNTAXES = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEGExtended12Bit: imagecodecs_plugin.PLUGIN_NAME,
    uid.JPEGLSNearLossless: "pyjpegls",
    uid.JPEG2000: imagecodecs_plugin.PLUGIN_NAME,
    uid.HTJ2K: imagecodecs_plugin.PLUGIN_NAME,
}
# GDCM is slower and holds the GIL, but it repairs the malformed streams of some encoders.
FALLBACK_DECODERS = dict.fromkeys((uid.JPEGLossless, uid.JPEGLosslessSV1), "gdcm")
DECODERS = LOSSLESS_SYNTAXES | LOSSY_SYNTAXES
imagecodecs_plugin.register_plugin()


def is_lossy(frame: Frame) -> bool:
    """Return whether `frame` has undergone lossy compression.

    LossyImageCompression takes precedence over the transfer syntax, because JPEG 2000 may be lossy or lossless.
    """
    declared_value = frame.get_text("LossyImageCompression")
    return declared_value == "01" or (frame.instance.transfer_syntax in LOSSY_SYNTAXES and declared_value != "00")


def decode_frame(frame: Frame, modality: str, is_half_resolution: bool = False) -> Float32Array:
    """Decode `frame` to Hounsfield units if `modality` is CT, and otherwise to intensities in which air is lowest.

    `is_half_resolution` interpolates a JPEG 2000 frame from its second level. Exceptions from the decoder propagate.
    """
    stored_values = _read_stored_values(frame.instance, frame.index, is_half_resolution)
    slope, intercept = frame.get_number("RescaleSlope"), frame.get_number("RescaleIntercept") or 0
    slope = 1 if slope is None else slope
    if not slope or not np.isfinite([slope, intercept]).all():
        raise ValueError(f"RescaleSlope={slope}, RescaleIntercept={intercept}; expected finite values, slope nonzero")
    values = stored_values.astype(np.float32)
    if modality == "CT" and (slope, intercept) == (1, 0) and "ModalityLUTSequence" in frame.instance.header:
        # LUTData is unsigned, so a negative Hounsfield unit is stored in two's complement.
        lut_values = apply_modality_lut(stored_values.astype(np.int32), frame.instance.header)
        values = lut_values.astype(np.int16).astype(np.float32)
    if modality != "CT" and frame.get_text("PhotometricInterpretation") == "MONOCHROME1":
        values = (2 ** (frame.get_number("BitsStored") or 16) - 1) - values
    if slope != 1:
        values *= slope
    if intercept:
        values += intercept
    if (padding_mask := _find_padding_mask(frame, stored_values)) is not None:
        values[padding_mask] = MIN_HU if modality == "CT" else values.min(where=~padding_mask, initial=0)
    return np.maximum(values, MIN_HU, out=values) if modality == "CT" else values


def try_decode_frame(frame: Frame, is_half_resolution: bool = False) -> Float32Array | None:
    """Decode `frame` by its own Modality, or return `None` if its pixel data is missing or corrupt."""
    try:
        return decode_frame(frame, frame.get_text("Modality").upper(), is_half_resolution)
    except MemoryError, FileNotFoundError:
        raise
    except Exception:  # the exception types differ between decoders
        return None


def _find_padding_mask(frame: Frame, stored_values: np.ndarray) -> np.ndarray | None:
    keywords = ("PixelPaddingValue", "PixelPaddingRangeLimit")
    limits = [limit for keyword in keywords for limit in frame.get_numbers(keyword)]
    if not limits or not np.isfinite(limits).all():
        return None
    stored_limits = np.array(limits, np.int64).astype(stored_values.dtype)  # -2000 is often encoded unsigned, as 63536
    padding_mask = (stored_values >= stored_limits.min()) & (stored_values <= stored_limits.max())
    # Some headers declare a value that also occurs in tissue, such as 0 HU. Actual padding includes an image corner.
    return padding_mask if any(padding_mask[row, column] for row in (0, -1) for column in (0, -1)) else None


def _read_stored_values(instance: Instance, frame_index: int, is_half_resolution: bool) -> np.ndarray:
    transfer_syntax, frame_count = instance.transfer_syntax, get_frame_count(instance)
    options = as_pixel_options(instance.header, pixel_keyword="PixelData", number_of_frames=frame_count)
    with open_pixel_data(instance) as (stream, element):
        rows, columns = options["rows"], options["columns"]
        if not transfer_syntax.is_encapsulated:
            bits_allocated = options["bits_allocated"]
            expected_bytes = rows * columns * frame_count * bits_allocated // 8
            if not expected_bytes <= element.length < expected_bytes + rows * columns:
                raise ValueError(
                    f"PixelData has {element.length} bytes; expected {expected_bytes} for Rows={rows}, "
                    f"Columns={columns}, NumberOfFrames={frame_count}, BitsAllocated={bits_allocated}"
                )
        options |= {"pixel_vr": element.VR or "OW", imagecodecs_plugin.HALF_RESOLUTION_OPTION: is_half_resolution}
        decode = partial(get_decoder(transfer_syntax).as_array, stream, index=frame_index, **options)
        offset = stream.tell()
        try:
            stored_values, _ = decode(decoding_plugin=DECODERS[transfer_syntax])
        except RuntimeError:
            if transfer_syntax not in FALLBACK_DECODERS:
                raise
            stream.seek(offset)
            stored_values, _ = decode(decoding_plugin=FALLBACK_DECODERS[transfer_syntax])
    if stored_values.shape != (rows, columns):
        raise ValueError(f"PixelData decodes to shape {stored_values.shape}; expected Rows={rows}, Columns={columns}")
    return stored_values


@contextmanager
def open_pixel_data(instance: Instance) -> Iterator[tuple[BinaryIO, RawDataElement]]:
    """Yield a stream positioned at the PixelData value of `instance`, which avoids parsing the header again."""
    element = instance.header.get_item(PIXEL_DATA_TAG, keep_deferred=True)
    if not isinstance(element, RawDataElement):
        raise ValueError("PixelData is absent")
    if instance.transfer_syntax.is_deflated:
        yield BytesIO(_read_inflated_pixel_data(instance)), element
        return
    with instance.path.open("rb") as file:
        file.seek(element.value_tell)
        yield file, element


@lru_cache(maxsize=1)
def _read_inflated_pixel_data(instance: Instance) -> bytes:
    return pydicom.dcmread(instance.path).PixelData
