"""Trains a small nnU-Net with nnunetv2's planner, trainer and predictor. Its paths come from the environment."""

import json
import multiprocessing
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from batchgenerators.utilities.file_and_folder_operations import load_json
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess
from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.paths import nnUNet_preprocessed
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

CPU = torch.device("cpu")


def train_and_predict(ct_path: str, mr_path: str, z_score_directory: str) -> None:
    """Train on dataset 1, and predict `ct_path`. Predict `mr_path` with a z-score copy in `z_score_directory`.

    The copy needs no training, because with instance normalization the network still finds a part of the liver.
    """
    extract_fingerprints([1], num_processes=1, verbose=False)
    plan_experiments([1])
    dataset_directory = Path(nnUNet_preprocessed) / "Dataset001_Phantom"
    plans = load_json(dataset_directory / "nnUNetPlans.json")
    configuration = plans["configurations"]["3d_fullres"]
    configuration |= {"patch_size": [24, 32, 48], "spacing": [7.0, 6.0, 6.0], "batch_size": 2}
    configuration["architecture"]["arch_kwargs"] |= {
        "n_stages": 3,
        "features_per_stage": [6, 12, 16],
        "kernel_sizes": [[3, 3, 3]] * 3,
        "strides": [[1, 1, 1], [2, 2, 2], [2, 2, 2]],
        "n_conv_per_stage": [1, 1, 1],
        "n_conv_per_stage_decoder": [1, 1],
    }
    (dataset_directory / "nnUNetPlans.json").write_text(json.dumps(plans))
    preprocess([1], configurations=["3d_fullres"], num_processes=[1])

    os.environ["nnUNet_n_proc_DA"] = "0"  # noqa: SIM112
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(0)
    plans["continue_training"] = False
    trainer = nnUNetTrainer(plans, "3d_fullres", "all", load_json(dataset_directory / "dataset.json"), device=CPU)
    trainer.num_epochs, trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 3, 70, 1
    trainer.configure_optimizers = lambda: _create_optimizer_and_scheduler(trainer)
    trainer.run_training()

    _write_prediction(trainer.output_folder_base, ct_path)
    plans_path = shutil.copytree(trainer.output_folder_base, Path(z_score_directory)) / "plans.json"
    plans_path.write_text(plans_path.read_text().replace("CTNormalization", "ZScoreNormalization"))
    _write_prediction(z_score_directory, mr_path)


def _write_prediction(results_directory: str, image_path: str) -> None:
    """Write the prediction and the preprocessed network input next to `image_path`."""
    predictor = nnUNetPredictor(device=CPU, perform_everything_on_device=False, allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(results_directory, ["all"])
    voxels, properties = SimpleITKIO().read_images([image_path])
    preprocessor = predictor.configuration_manager.preprocessor_class(verbose=False)
    network_input, *_ = preprocessor.run_case_npy(
        voxels, None, dict(properties), predictor.plans_manager, predictor.configuration_manager, predictor.dataset_json
    )
    np.save(image_path.replace("image.nii.gz", "input.npy"), network_input[0])
    prediction = predictor.predict_single_npy_array(voxels, properties)
    SimpleITKIO().write_seg(prediction, image_path.replace("image.nii.gz", "prediction.nii.gz"), properties)


def _create_optimizer_and_scheduler(trainer):
    """Use Adam, which converges in 200 steps, and replace nnU-Net's scheduler, which predates this torch."""
    optimizer = torch.optim.Adam(trainer.network.parameters(), 0.02)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.35)


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # otherwise each of nnunetv2's many child processes imports torch again
    train_and_predict(*sys.argv[1:])
