"""The training loop. It writes a model directory that `node serve` and `node measure` can load."""

import hashlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from node.core.errors import UsageError
from node.core.validation import load_toml_model
from node.datasets.cases import Case
from node.segmentation.device import select_inference_dtype
from node.segmentation.model_spec import SPEC_FILE, ModelIdentity, ModelSpec, NnUNetSpec
from node.segmentation.networks import Network, UNet
from node.segmentation.predictor import build_network, load_network, save_model
from node.training.checkpoint import (
    Checkpoint,
    TrainingHistory,
    read_history,
    restore_training_state,
    save_training_state,
)
from node.training.loss import compute_loss
from node.training.optimizer import MuonAdamW
from node.training.sampler import PatchSampler, select_validation_patients
from node.training.simulation.simulator import SAMPLING_CONFIGS
from node.training.tensor_ops import set_random_seed
from node.training.workers import SampleWorkers, start_sample_workers

STATE_FILE = "training-state.safetensors"
SAMPLE_DIRECTORY = ".samples"  # exists only during a run
WARM_UP_FRACTION = 0.02
DECAY_FRACTION = 0.8
BATCH_NORM_UPDATE_FRACTION = 0.8  # from scratch, batch norm statistics are frozen after this fraction of the steps
BACKGROUND_BIAS = 4.0  # the initial background logit: most voxels are background


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The initial model and the hyperparameters of a run."""

    base_model_directory: Path  # provides the architecture and, unless `from_scratch`, the initial weights
    from_scratch: bool
    teacher_directory: Path | None
    version: str
    step_count: int
    time_limit_seconds: float = math.inf  # shortens the learning rate schedule if it is reached before `step_count`
    batch_size: int
    patch_shape: tuple[int, int, int]
    learning_rate: float
    use_simulation: bool
    use_calibrated_labels: bool = True
    worker_count: int = 0  # 0 prepares and simulates samples in the training process
    checkpoint_interval: int
    validation_batch_count: int
    seed: int


def train_network(
    cases: list[Case],
    output_directory: Path,
    config: TrainingConfig,
    device: torch.device,
    report_progress: Callable[[int, TrainingHistory], None],
) -> TrainingHistory:
    """Train on `cases` with `config` on `device`, and save the weights at every checkpoint.

    An unfinished run in `output_directory` is resumed. `report_progress` is called after every step.
    """
    spec = _create_output_spec(config, output_directory)
    state_path = output_directory / STATE_FILE
    set_random_seed(config.seed)
    network = _create_initial_network(config, spec).to(device)
    optimizer = MuonAdamW(network)
    history = resume_or_start_run(state_path, compute_input_fingerprint(cases, spec, config), network, optimizer)
    if history.checkpoints and compute_progress(history.checkpoints[-1], config) >= 1:
        return history
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True  # all batches have one shape
        torch.set_num_threads(1)  # the other cores are for the workers
    with start_sample_workers(config.worker_count, output_directory / SAMPLE_DIRECTORY, spec) as workers:
        training_paths, validation_paths = _prepare_and_split_samples(cases, spec, config, workers)

        def create_sampler(paths: list[Path], is_reproducible: bool) -> PatchSampler:
            simulation_workers = workers if config.use_simulation else None
            return PatchSampler(paths, spec, config.patch_shape, device, simulation_workers, is_reproducible)

        set_random_seed(config.seed)
        sampler = create_sampler(validation_paths, is_reproducible=True)
        validation_batches = [sampler.sample_batch(config.batch_size) for _ in range(config.validation_batch_count)]
        set_random_seed(config.seed + 1 + (history.checkpoints[-1].step if history.checkpoints else 0))
        sampler = create_sampler(training_paths, is_reproducible=not config.worker_count)
        steps = iter_training_steps(
            network, optimizer, sampler.sample_batch, _compute_batch_losses, validation_batches, history, config
        )
        run_and_save_steps(steps, network, optimizer, spec, history, output_directory, report_progress)
    return history


def run_and_save_steps(
    steps: Iterator[int],
    network: Network,
    optimizer: MuonAdamW,
    spec: ModelIdentity,
    history: TrainingHistory,
    output_directory: Path,
    report_progress: Callable[[int, TrainingHistory], None],
) -> None:
    """Run `steps`. At each checkpoint of `history`, save the model and the training state to `output_directory`."""
    for step in steps:
        if history.checkpoints[-1].step == step:
            if step:
                save_model(output_directory, network, spec)
            save_training_state(output_directory / STATE_FILE, network, optimizer, history)
        if step:
            report_progress(step, history)


def compute_progress(checkpoint: Checkpoint, config: TrainingConfig) -> float:
    """Return the completed fraction of the run, by steps or by time, whichever is greater."""
    return max(checkpoint.step / config.step_count, checkpoint.training_seconds / config.time_limit_seconds)


def iter_training_steps[Module: Network](
    network: Module,
    optimizer: MuonAdamW,
    sample_batch: Callable[[int], tuple[Tensor, Tensor, Tensor]],
    compute_losses: Callable[[Module, Tensor, Tensor, Tensor], Iterable[Tensor]],
    validation_batches: list[tuple[Tensor, Tensor, Tensor]],
    history: TrainingHistory,
    config: TrainingConfig,
) -> Iterator[int]:
    """Train from the last checkpoint of `history`, append checkpoints to it, and yield each step's number."""

    def compute_validation_loss() -> float:
        network.eval()
        with torch.no_grad():
            return fmean(float(loss) for batch in validation_batches for loss in compute_losses(network, *batch))

    if not history.checkpoints:
        initial = Checkpoint(step=0, training_loss=None, validation_loss=compute_validation_loss(), cpu_seconds=0)
        history.checkpoints.append(initial)
        yield 0
    state = history.checkpoints[-1].model_copy()
    start_seconds = time.monotonic() - state.training_seconds
    start_cpu_seconds = time.process_time() - state.cpu_seconds
    training_losses: list[Tensor] = []  # they stay on the device, since reading one would wait for it
    while (progress := compute_progress(state, config)) < 1:
        # Batches are too small and too heterogeneous for their statistics to match those used at inference.
        network.train(config.from_scratch and progress < BATCH_NORM_UPDATE_FRACTION)
        for loss in compute_losses(network, *sample_batch(config.batch_size)):
            loss.backward()
            training_losses.append(loss.detach())
        warm_up_factor = (progress + 1 / config.step_count) / WARM_UP_FRACTION
        optimizer.update_parameters(config.learning_rate * min(warm_up_factor, 1, (1 - progress) / DECAY_FRACTION))
        state.step, state.training_seconds = state.step + 1, time.monotonic() - start_seconds
        if state.step % config.checkpoint_interval == 0 or compute_progress(state, config) >= 1:
            state.training_loss, training_losses = float(torch.stack(training_losses).nanmean()), []
            state.validation_loss = compute_validation_loss()
            state.cpu_seconds = time.process_time() - start_cpu_seconds
            history.checkpoints.append(state.model_copy())
        yield state.step


def _create_output_spec(config: TrainingConfig, output_directory: Path) -> ModelSpec:
    """Return the base model's spec with the new name and version. Raise `UsageError` if `config` cannot train it."""
    spec = load_toml_model(
        config.base_model_directory / SPEC_FILE,
        ModelSpec,
        version=config.version,
        name=output_directory.resolve().name[:24],
    )
    if isinstance(spec.network, NnUNetSpec):
        raise UsageError(f"{config.base_model_directory} is an imported nnU-Net. Train it with nnU-Net itself.")
    if any(size % spec.network.stride for size in config.patch_shape):
        raise UsageError(f"Each side of the patch {config.patch_shape} must be a multiple of {spec.network.stride}.")
    # The interval was calibrated for other weights.
    return spec.model_copy(update={"preserve_volume": True, "interval": {}})


def _compute_batch_losses(
    network: Network, images: Tensor, soft_labels: Tensor, label_mask: Tensor
) -> Iterator[Tensor]:
    # bfloat16 has the exponent range of float32, so gradients need no scaling.
    use_autocast = select_inference_dtype(images.device) != torch.float32
    with torch.autocast(images.device.type, torch.bfloat16, enabled=use_autocast):
        outputs = list(network.forward_training_batch(images, soft_labels))
    return (compute_loss(logits, targets, label_mask) for logits, targets in outputs)


def _create_initial_network(config: TrainingConfig, spec: ModelSpec) -> Network:
    if not config.from_scratch:
        return load_network(config.base_model_directory, spec)
    network = build_network(spec)
    for module in network.modules():
        if isinstance(module, UNet) and module.head.bias is not None:
            module.head.bias.data[0] = BACKGROUND_BIAS
    return network


def compute_input_fingerprint(cases: list[Case], spec: ModelIdentity, config: TrainingConfig) -> str:
    """Return a hash of the names of `cases` and of the initial weights, which `spec` and `config` determine."""
    lines = [spec.weights_sha256, str(config.from_scratch), *sorted(case.name for case in cases)]
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def resume_or_start_run(
    state_path: Path, input_fingerprint: str, network: Network, optimizer: MuonAdamW
) -> TrainingHistory:
    """Restore `network` and `optimizer` from `state_path` if it exists, and return the history of the run."""
    directory = state_path.parent
    if not state_path.exists():
        if directory.exists() and any(directory.glob("*.safetensors")):
            raise UsageError(f"{directory} already contains a model. Choose another output directory.")
        return TrainingHistory(input_fingerprint=input_fingerprint)
    history = read_history(state_path)
    if history.input_fingerprint != input_fingerprint:
        raise UsageError(
            f"{directory} contains a run on other cases or from another model. Choose another output directory."
        )
    restore_training_state(state_path, network, optimizer)
    return history


def _prepare_and_split_samples(
    cases: list[Case], spec: ModelSpec, config: TrainingConfig, workers: SampleWorkers
) -> tuple[list[Path], list[Path]]:
    """Return the training and the validation sample files, from the `cases` whose contrast the architecture uses."""
    source_contrasts = SAMPLING_CONFIGS[spec.network.architecture].source_contrast_weights
    cases = [case for case in cases if case.contrast in source_contrasts]
    patients_by_modality = defaultdict(set)
    for case in cases:
        patients_by_modality[str(case.modality)].add(case.patient_key)
    validation_patients = select_validation_patients(patients_by_modality)
    paths = workers.prepare_samples(cases, config.teacher_directory, config.use_calibrated_labels)
    training_paths: list[Path] = []
    validation_paths: list[Path] = []
    for case, path in zip(cases, paths, strict=True):
        (validation_paths if case.patient_key in validation_patients else training_paths).append(path)
    return training_paths, validation_paths
