"""A compact copy of the images that is kept with a result, so that it can be drawn after the images are deleted."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from node.core.filesystem import open_atomic_writer
from node.core.parallel import map_in_threads
from node.imaging.grid import Float32Array, Grid
from node.imaging.volume_reader import VolumeReader

PREVIEW_FILE = "preview.npz"
CT_RANGE_HU = (-200.0, 310.0)  # 2 HU for each gray level; it holds every soft-tissue window
MR_MAX_PERCENTILE = 99.9
JPEG_QUALITY = 85


@dataclass(frozen=True, eq=False)
class Preview:
    """`voxels[::a, ::b, ::c]` of a series, as one 8-bit JPEG for each slice. No reported mask is drawn on it."""

    strides: tuple[int, int, int]
    value_range: tuple[float, float]  # the image values of the gray levels 0 and 255
    encoded_slices: list[bytes]

    @classmethod
    def from_reader(cls, reader: VolumeReader) -> Self:
        """Encode the preview of `reader`, whose slices must have been read."""
        low, high = CT_RANGE_HU
        if reader.modality != "CT":
            sample = reader.preview[::2, ::4, ::4]
            low, high = float(sample.min()), float(np.percentile(sample, MR_MAX_PERCENTILE)) + 1e-6

        def encode_slice(plane: Float32Array) -> bytes:
            gray_levels = ((plane - low) * (255 / (high - low)) + 0.5).clip(0, 255).astype(np.uint8)
            return bytes(imagecodecs.jpeg8_encode(gray_levels, JPEG_QUALITY))

        return cls(reader.strides, (low, high), list(map_in_threads(encode_slice, reader.preview)))

    def decode_slice(self, index: int) -> NDArray[np.uint8]:
        """Return the gray levels of the preview's slice `index`."""
        return imagecodecs.jpeg8_decode(self.encoded_slices[index])

    @cached_property
    def gray_levels(self) -> NDArray[np.uint8]:
        """The gray levels of every slice."""
        return np.stack([self.decode_slice(index) for index in range(len(self.encoded_slices))])

    def convert_to_values(self, gray_levels: np.ndarray) -> Float32Array:
        """Return the image values that `gray_levels` stand for."""
        low, high = self.value_range
        return (low + gray_levels * ((high - low) / 255)).astype(np.float32)

    def create_reader(self, grid: Grid, modality: str) -> VolumeReader:
        """Return a reader of the `modality` series on `grid` whose preview is this one, and which has no slices."""
        reader = VolumeReader(grid, modality, tuple)
        reader.strides, reader.preview_grid = self.strides, grid.subsample(self.strides)
        reader.preview = self.convert_to_values(self.gray_levels)
        return reader

    def create_slice_reader(self, grid: Grid, modality: str) -> VolumeReader:
        """Return a reader whose slices are those of this preview, of a `modality` series on `grid`."""
        return VolumeReader(
            grid.subsample(self.strides), modality, lambda: map(self.convert_to_values, self.gray_levels)
        )

    def save(self, directory: Path) -> None:
        """Write the preview to `directory`."""
        with open_atomic_writer(directory / PREVIEW_FILE) as file:
            np.savez(
                file,
                strides=self.strides,
                value_range=self.value_range,
                lengths=[len(encoded) for encoded in self.encoded_slices],
                data=np.frombuffer(b"".join(self.encoded_slices), np.uint8),
            )

    @classmethod
    def load(cls, directory: Path) -> Self | None:
        """Read the preview in `directory`. A result of format 1 has none."""
        if not (directory / PREVIEW_FILE).exists():
            return None
        with np.load(directory / PREVIEW_FILE) as arrays:
            parts = np.split(arrays["data"], np.cumsum(arrays["lengths"])[:-1])
            strides, value_range = tuple(arrays["strides"].tolist()), tuple(arrays["value_range"].tolist())
            return cls(strides, value_range, [part.tobytes() for part in parts])
