"""Runs a model's trainer reproducibly."""

from collections.abc import Callable
from dataclasses import replace

import torch

from curbcast.models.training.declared_features import DeclaredFeatureFitter
from curbcast.models.training.job import TrainingJob, TrainingResult


def run_trainer(job: TrainingJob) -> TrainingResult:
    """Seed PyTorch with `job.seed`, and run the trainer of `job.task`."""
    # The order of floating-point summation depends on the thread count, and small networks gain little from threads.
    torch.set_num_threads(1)
    torch.manual_seed(job.seed)
    train_model: Callable[[TrainingJob], TrainingResult] = job.task.spec.import_trainer().train_model
    if not job.task.declared_features.names:
        return train_model(job)
    fitter = DeclaredFeatureFitter(job)
    return fitter.extend_result(train_model(replace(job, prepare_dataset=fitter.prepare_dataset)))
