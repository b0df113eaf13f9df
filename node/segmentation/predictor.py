"""Loads and saves model directories, and runs a network on a preprocessed volume."""

import hashlib
from pathlib import Path
from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from node.core.errors import UsageError
from node.imaging.volume_reader import VolumeReader
from node.segmentation.device import select_inference_dtype
from node.segmentation.model_spec import (
    SPEC_FILE,
    WEIGHTS_FILE,
    InferenceOptions,
    ModelIdentity,
    ModelSpec,
    NnUNetSpec,
    read_model_spec,
    read_weights,
    write_model_file,
    write_model_spec,
)
from node.segmentation.networks import LiverNet, Network, VNet
from node.segmentation.nnunet import NnUNet, preprocess_for_nnunet
from node.segmentation.preprocessing import PreprocessedVolume, preprocess_volume
from node.segmentation.resampling import Resampler

MAX_SLAB_VOXELS = 6_000_000
SLAB_MARGIN_STRIDES = 3  # the context on each side of a slab, in multiples of the network's stride


def build_network(spec: ModelSpec) -> Network:
    """Build the network that `spec` describes, with randomly initialized weights."""
    if isinstance(spec.network, NnUNetSpec):
        return NnUNet(spec, spec.network)
    return (VNet if spec.network.architecture == "vnet" else LiverNet)(spec.network, len(spec.organs))


def load_network(model_directory: Path, spec: ModelSpec) -> Network:
    """Build the network that `spec` describes, with the weights in `model_directory`."""
    return load_weights(build_network(spec), model_directory, spec)


def load_weights[Module: nn.Module](network: Module, model_directory: Path, spec: ModelIdentity) -> Module:
    """Load the weights in `model_directory`, which must match `spec`, into `network`, and return it."""
    try:
        network.load_state_dict(safetensors.torch.load(read_weights(model_directory, spec)))
    except RuntimeError as error:
        raise UsageError(
            f"{model_directory / WEIGHTS_FILE} does not match the network that {SPEC_FILE} describes."
        ) from error
    return network


def save_model[Spec: ModelIdentity](model_directory: Path, network: nn.Module, spec: Spec) -> Spec:
    """Write `network` (kernels in float16) and `spec` to `model_directory`. Return `spec` with the new checksum."""
    state = {name: tensor.half() if tensor.dim() > 1 else tensor for name, tensor in network.state_dict().items()}
    weights = safetensors.torch.save({name: tensor.contiguous().cpu().clone() for name, tensor in state.items()})
    spec = spec.model_copy(update={"weights_sha256": hashlib.sha256(weights).hexdigest()})
    write_model_file(model_directory / WEIGHTS_FILE, weights)
    write_model_spec(model_directory, spec)
    return spec


class Predictor:
    """A `network` prepared for inference on `device`, with the options derived from `spec` and `reference_mode`."""

    def __init__(self, spec: ModelSpec, network: Network, device: torch.device, reference_mode: bool = False) -> None:
        self.spec, self.device = spec, device
        self.options = InferenceOptions.from_spec(spec, reference_mode)
        self._dtype = select_inference_dtype(device) if self.options.use_reduced_precision else torch.float32
        if self.options.fuse_batch_norms:
            network.fuse_batch_norms()
        self._network = network.eval().to(device, self._dtype)

    @classmethod
    def load(cls, model_directory: Path, device: torch.device, reference_mode: bool = False) -> Self:
        """Load the model in `model_directory` onto `device`. See `InferenceOptions.from_spec` for `reference_mode`."""
        spec = read_model_spec(model_directory)
        return cls(spec, load_network(model_directory, spec), device, reference_mode)

    def preprocess_volume(self, reader: VolumeReader) -> PreprocessedVolume:
        """Read the slices of `reader`, and resample and normalize them for the network."""
        if self.options.use_spline_resampling:
            return preprocess_for_nnunet(reader, self.spec, self.device)
        resampler = Resampler(reader.grid, self.spec.spacing_mm, self.device)
        slices = reader.iter_slices(min(self.spec.spacing_mm) if self.options.decode_at_network_resolution else 0)
        image = preprocess_volume(slices, reader.modality, resampler, self.spec.intensity)
        return PreprocessedVolume(resampler, image, image)

    @torch.no_grad()
    def predict_probabilities(self, volume: Tensor) -> Tensor:
        """Return each ensemble member's probabilities for a preprocessed `volume`, as (members, organs, z, y, x)."""
        stride = self.spec.network.stride
        depth, height, width = volume.shape
        padded = functional.pad(volume, (0, -width % stride, 0, -height % stride, 0, -depth % stride))
        padded = padded.to(self._dtype)
        if not self.options.split_into_slabs or padded.numel() <= MAX_SLAB_VOXELS:
            return self._network.predict_probabilities(padded)[..., :depth, :height, :width]
        # Slabs start at multiples of `stride`, since the network is not equivariant to other shifts.
        margin = SLAB_MARGIN_STRIDES * stride
        thickness = max(margin, MAX_SLAB_VOXELS // padded[0].numel() // stride * stride - 2 * margin)
        slabs = []
        for start in range(0, len(padded), thickness):
            context_start = max(0, start - margin)
            slab = self._network.predict_probabilities(padded[context_start : start + thickness + margin])
            offset = start - context_start
            slabs.append(slab[:, :, offset : offset + thickness].clone())
        return torch.cat(slabs, dim=2)[..., :depth, :height, :width]


def compute_majority_vote(probabilities: Tensor) -> Tensor:
    """Return the median of `probabilities` over axis 0, which has one or three ensemble members.

    The median of three exceeds 0.5 exactly where two members do, which is the majority vote of Chlebus 2019.
    """
    if len(probabilities) == 1:
        return probabilities[0]
    first, second, third = probabilities
    return third.clamp(torch.minimum(first, second), torch.maximum(first, second))
