"""Decides whether a JPEG 2000 CT may be decoded without its finest wavelet level, which takes most of the time."""

import numpy as np

from node.imaging.decoding import try_decode_frame
from node.imaging.hounsfield import find_implausibility
from node.imaging.imagecodecs_plugin import WAVELET_SYNTAXES
from node.imaging.stacks import Stack

MIN_PIXELS_PER_VOXEL = 3
BLOCK_PIXELS = 16
MAX_BLOCK_DIFFERENCE_HU = 30


def is_half_resolution_sufficient(stack: Stack, voxel_spacing_mm: float) -> bool:
    """Return whether `stack` at half its in-plane resolution gives the same image at `voxel_spacing_mm`.

    The middle slice is decoded both ways. The two differ where the stored values are not linear in Hounsfield units,
    as with a padding value above the tissue's or a sign that only the header declares.
    """
    grid, frame = stack.grid, stack.middle_frame
    if (
        stack.modality != "CT"
        or any(other.instance.transfer_syntax not in WAVELET_SYNTAXES for other in stack.frames)
        or MIN_PIXELS_PER_VOXEL * max(grid.pixel_spacing_mm) > voxel_spacing_mm
        or grid.rows % BLOCK_PIXELS
        or grid.columns % BLOCK_PIXELS
    ):
        return False
    exact, approximate = try_decode_frame(frame), try_decode_frame(frame, is_half_resolution=True)
    # Ringing widens the range of values, which would hide an export through a window.
    if exact is None or approximate is None or not np.ptp(exact) or find_implausibility(exact[::4, ::4]):
        return False
    blocks = (approximate - exact).reshape(grid.rows // BLOCK_PIXELS, BLOCK_PIXELS, -1, BLOCK_PIXELS)
    return bool(np.abs(blocks.mean(axis=(1, 3))).max() <= MAX_BLOCK_DIFFERENCE_HU)
