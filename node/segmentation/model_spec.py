"""The schema of `model.toml`, which describes a model directory. Importing this module does not import torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, Self

import tomli_w
from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from node.core.anatomy import ValidOrganKey
from node.core.errors import UsageError
from node.core.filesystem import get_resource_directory, open_atomic_writer
from node.core.validation import StrictModel, load_toml_model

SPEC_FILE, WEIGHTS_FILE = "model.toml", "weights.safetensors"
Spacing = Annotated[float, Field(ge=0.3, le=10)]


class NetworkSpec(StrictModel):
    """The `[network]` table of a V-Net or a Liver-Net."""

    architecture: Literal["vnet", "livernet"]
    """A 3D V-Net, or three orthogonal 2D U-Nets."""
    widths: list[PositiveInt]
    """The number of channels at each resolution level, from fine to coarse."""
    encoder_depths: list[int]
    """The number of convolution blocks at each level of the encoder."""
    decoder_depths: list[int]
    """The number of convolution blocks at each level of the decoder, which omits the coarsest level."""

    @model_validator(mode="after")
    def _check_level_counts(self) -> Self:
        if not len(self.widths) == len(self.encoder_depths) == len(self.decoder_depths) + 1:
            raise ValueError(
                f"widths has {len(self.widths)} entries, so encoder_depths must have as many and decoder_depths one "
                f"fewer; they have {len(self.encoder_depths)} and {len(self.decoder_depths)}"
            )
        return self

    @property
    def stride(self) -> int:
        """The total downsampling factor. Each dimension of the input must be a multiple of it."""
        return 1 << (len(self.widths) - 1)


class NnUNetSpec(StrictModel):
    """The `[network]` table of an imported nnU-Net.

    Class names come from fixed lists, so a model directory cannot make the node import or call other code.
    """

    architecture: Literal["nnunet"]
    """An nnU-Net v2."""
    class_name: Literal["PlainConvUNet", "ResidualEncoderUNet"]
    """The network class in `dynamic_network_architectures`."""
    norm: Literal["InstanceNorm3d", "BatchNorm3d"]
    """The normalization layer in `torch.nn`."""
    activation: Literal["LeakyReLU", "ReLU"]
    """The activation layer in `torch.nn`."""
    arguments: dict[str, JsonValue]
    """The other keyword arguments of `class_name`."""
    classes: PositiveInt
    """The number of output classes, including the background."""
    labels: dict[ValidOrganKey, list[PositiveInt]]
    """The output classes that make up each organ."""
    folds: PositiveInt
    """The number of cross-validation folds, whose logits are averaged."""
    patch: tuple[PositiveInt, PositiveInt, PositiveInt]
    """The size of the sliding window in voxels, along the network's axes."""
    flips: list[int]
    """The (z, y, x) axes to flip before `order` is applied."""
    order: list[int]
    """The permutation that maps the flipped (z, y, x) axes to the network's axes."""
    mirror_axes: list[int]
    """The network's axes that are mirrored for test-time augmentation."""
    mean_and_deviation: tuple[float, float] | None = None
    """The mean and standard deviation of the preprocessed intensities. If omitted, they are computed per volume."""

    @property
    def stride(self) -> int:
        """Always 1: sliding-window inference accepts any input size."""
        return 1


class IntensityRule(StrictModel):
    """The `[intensity]` table: how voxel values are normalized."""

    ct_window_hu: tuple[float, float]
    """The range of Hounsfield units that is mapped to 0..1."""
    ct_air_hu: float = -1000
    """Lower values are clamped to this before resampling."""
    mr_percentiles: tuple[float, float]
    """The percentiles mapped to 0 and 1. The second is taken over voxels above the mean, which excludes air."""
    mr_ceiling: PositiveFloat
    """Normalized MR intensities are clamped to this maximum."""


class ConfidenceLimits(StrictModel):
    """The `[confidence]` table. A volume is flagged above the first limit of a pair, and withheld above the second."""

    ct_uncertainty: tuple[float, float]
    """Limits on CT for the volume with intermediate probability, as a fraction of the organ's volume."""
    mr_uncertainty: tuple[float, float]
    """Limits on MR for the volume with intermediate probability, as a fraction of the organ's volume."""
    disagreement: tuple[float, float]
    """Limits for 1 minus the lowest Dice coefficient between an ensemble member and the result."""
    noise: tuple[float, float]
    """Limits for the median absolute difference of adjacent voxels inside the organs, after normalization."""

    def get_uncertainty_limits(self, modality: str) -> tuple[float, float]:
        """Return the uncertainty limits that apply to `modality`."""
        return self.ct_uncertainty if modality == "CT" else self.mr_uncertainty


class IntervalModel(StrictModel):
    """An `[interval.ORGAN]` table: the terms of the half-width of the 95% interval, which add in quadrature."""

    boundary_mm: NonNegativeFloat
    """The displacement of the whole surface, at any slice spacing."""
    slice_spacing_factor: NonNegativeFloat
    """A second displacement of the surface, as a fraction of the slice spacing."""
    uncertainty_factor: float = Field(ge=0, le=1)
    """The fraction of the volume with intermediate probability that counts as error."""


class ModelIdentity(StrictModel):
    """The keys that every `model.toml` has."""

    format: Literal[1]
    """The version of this file format."""
    name: str = Field(min_length=1, max_length=24)
    """The model's name in reports."""
    version: str = Field(min_length=1, max_length=24)
    """The model's version in reports."""
    weights_sha256: str
    """The SHA-256 digest of `weights.safetensors`."""

    @property
    def release(self) -> str:
        """An identifier of the exact weights, independent of the model directory's name."""
        return f"{self.version}+{self.weights_sha256[:8]}"

    @property
    def full_name(self) -> str:
        """The name and the release, as a result records them."""
        return f"{self.name} {self.release}"


class ModelSpec(ModelIdentity):
    """The contents of the `model.toml` of a model that segments organs."""

    organs: list[ValidOrganKey]
    """The classes after the background, in the network's output order."""
    spacing_mm: tuple[Spacing, Spacing, Spacing]
    """The network's voxel spacing: inferior to superior, anterior to posterior, and right to left."""
    seen_only_in_simulation: list[str]
    """Conditions that occurred only in simulated training data. Every report lists them."""
    preserve_volume: bool = False
    """Threshold each mask so that its volume is the sum of its probabilities, instead of at 0.5, which shrinks an organ
    in thick slices. It changes the volumes, so change `version` with it."""
    network: NetworkSpec | NnUNetSpec = Field(discriminator="architecture")
    """The network architecture."""
    intensity: IntensityRule
    """The intensity normalization."""
    confidence: ConfidenceLimits
    """The limits at which a volume is flagged or withheld."""
    interval: dict[ValidOrganKey, IntervalModel] = Field(default_factory=dict)
    """The coefficients of the 95% interval of each organ. An organ without a table has no interval."""


@dataclass(frozen=True, kw_only=True)
class InferenceOptions:
    """The optional steps of inference. The first five are optimizations that can change a result slightly."""

    crop_to_body: bool
    use_reduced_precision: bool
    fuse_batch_norms: bool
    split_into_slabs: bool
    decode_at_network_resolution: bool
    exclude_fat: bool  # set the probability to zero inside fat on CT
    use_spline_resampling: bool  # resample as nnU-Net does

    @classmethod
    def from_spec(cls, spec: ModelSpec, reference_mode: bool = False) -> Self:
        """Derive the options for `spec`. `reference_mode` disables the optimizations, as a baseline to test them.

        An imported nnU-Net always runs without them, since they are validated on the built-in architectures only.
        """
        is_nnunet = isinstance(spec.network, NnUNetSpec)
        is_optimized = not (reference_mode or is_nnunet)
        return cls(
            crop_to_body=is_optimized,
            use_reduced_precision=is_optimized,
            fuse_batch_norms=is_optimized,
            split_into_slabs=is_optimized,
            decode_at_network_resolution=is_optimized,
            exclude_fat=not is_nnunet,
            use_spline_resampling=is_nnunet,
        )


def find_model_directory(name: str, site_models_directory: Path | None = None) -> Path:
    """Return the directory of model `name`: in `site_models_directory`, else bundled, else `name` as a path."""
    for parent in (site_models_directory, get_resource_directory("models")):
        if parent and (parent / name / SPEC_FILE).is_file():
            return parent / name
    if (Path(name) / SPEC_FILE).is_file():
        return Path(name)
    raise UsageError(f"There is no model '{name}': no directory of that name contains {SPEC_FILE}.")


def list_model_directories(site_models_directory: Path | None) -> list[Path]:
    """Return the directory of every model in `site_models_directory`, then of every bundled one."""
    parents = filter(None, (site_models_directory, get_resource_directory("models")))
    return [path.parent for parent in parents for path in sorted(parent.glob(f"*/{SPEC_FILE}"))]


def read_model_spec(model_directory: Path) -> ModelSpec:
    """Read and validate the `model.toml` in `model_directory`."""
    return load_toml_model(model_directory / SPEC_FILE, ModelSpec)


def write_model_spec(model_directory: Path, spec: ModelIdentity) -> None:
    """Write `spec` to the `model.toml` in `model_directory`."""
    write_model_file(
        model_directory / SPEC_FILE, tomli_w.dumps(spec.model_dump(mode="json", exclude_none=True)).encode()
    )


def write_model_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically and world-readable, since the service often runs as another user."""
    with open_atomic_writer(path) as file:
        file.write(content)
    path.chmod(0o644)


def read_weights(model_directory: Path, spec: ModelIdentity) -> bytes:
    """Read the weights file in `model_directory`, and verify it against `spec.weights_sha256`."""
    path = model_directory / WEIGHTS_FILE
    try:
        weights = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}.") from error
    if hashlib.sha256(weights).hexdigest() != spec.weights_sha256:
        raise UsageError(f"{path} does not match the checksum in {SPEC_FILE} (weights_sha256). Copy the model again.")
    return weights
