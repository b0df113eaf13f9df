"""The inference device, and the models that have been loaded onto it."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from node.core.anatomy import StructureKey
from node.core.errors import DeviceFailureError
from node.imaging.mask import Mask
from node.imaging.volume_reader import VolumeReader
from node.segmentation.device import is_cuda_functional, select_device
from node.segmentation.inference import segment_volume
from node.segmentation.liver_segments.predictor import LiverSegmentsPredictor
from node.segmentation.liver_segments.spec import DEFAULT_MODEL_NAME
from node.segmentation.model_spec import find_model_directory
from node.segmentation.predictor import Predictor
from node.segmentation.statistics import Segmentation

log = logging.getLogger(__name__)


class ModelCache:
    """Loads each model once per device. `reference_mode` is passed to `InferenceOptions.from_spec`."""

    def __init__(self, device: str, site_models_directory: Path | None, reference_mode: bool) -> None:
        self.device = select_device(device)
        self._site_models_directory = site_models_directory
        self._reference_mode = reference_mode
        self._predictors: dict[tuple[str, torch.device], Predictor] = {}
        self._segments_predictors: dict[str, LiverSegmentsPredictor] = {}

    def get_predictors(self, names: Sequence[str], device: torch.device | None = None) -> list[Predictor]:
        """Return a predictor for each model in `names`, loading it onto `device` (default: the cache's) if needed."""
        device = device or self.device
        for name in names:
            if (name, device) not in self._predictors:
                model_directory = find_model_directory(name, self._site_models_directory)
                self._predictors[name, device] = Predictor.load(model_directory, device, self._reference_mode)
        return [self._predictors[name, device] for name in names]

    @property
    def loaded_model_names(self) -> str:
        """The name and release of each loaded model, comma-separated."""
        specs = (
            predictor.spec for cache in (self._predictors, self._segments_predictors) for predictor in cache.values()
        )
        return ", ".join(sorted({spec.full_name for spec in specs}))

    def divide_liver(
        self, reader: VolumeReader, liver_mask: Mask, name: str = DEFAULT_MODEL_NAME
    ) -> dict[StructureKey, Mask]:
        """Partition `liver_mask` into Couinaud segments with the model `name`. An empty segment has no entry.

        The image is the preview of `reader`, which `segment_volume` or `reader.load_preview` must have filled.
        """
        return self.get_segments_predictor(name).divide_liver(reader, liver_mask)

    def get_segments_predictor(self, name: str = DEFAULT_MODEL_NAME) -> LiverSegmentsPredictor:
        """Return the predictor of the liver segments model `name`, loading it if needed."""
        if name not in self._segments_predictors:
            model_directory = find_model_directory(name, self._site_models_directory)
            self._segments_predictors[name] = LiverSegmentsPredictor(model_directory)
        return self._segments_predictors[name]

    def warm_up(self, names: Sequence[str]) -> None:
        """Load the models in `names` and run each on a small volume, so that the first job has no start-up cost."""
        for predictor in self.get_predictors(names):
            predictor.predict_probabilities(torch.zeros(32, 32, 32, device=self.device))

    def segment_volume(
        self, reader: VolumeReader, names: Sequence[str], organs: Sequence[StructureKey]
    ) -> Segmentation:
        """Segment `organs` in `reader` with the models in `names`. Retry on the CPU after an error on the GPU.

        Raise `DeviceFailureError` if the error has corrupted the CUDA context.
        """
        try:
            return segment_volume(reader, self.get_predictors(names), organs)
        except RuntimeError as error:  # the base class of torch's CUDA, cuDNN and out-of-memory errors
            if self.device.type != "cuda":
                raise
            if not (isinstance(error, torch.OutOfMemoryError) or is_cuda_functional()):
                raise DeviceFailureError("The CUDA context is corrupt. Restart the process.") from error
            log.warning("Segmenting this series on the CPU, after %s on the GPU.", type(error).__name__)
        torch.cuda.empty_cache()  # outside the handler, whose traceback refers to the tensors
        return segment_volume(reader, self.get_predictors(names, torch.device("cpu")), organs)
