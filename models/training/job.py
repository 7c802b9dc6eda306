"""The argument and the result of a trainer's `train_model`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.task import PredictionTask


@dataclass(frozen=True)
class TrainingJob:
    """Iterating over `scoring_events` replays the history through the engine, once, which updates `context`."""

    # The items that `task.scoring_queue` returns: `EtaEvents` for an ETA task, else requests and labels.
    scoring_events: Iterator[Any]
    context: ProcessingContext
    task: PredictionTask
    variant: str
    # An instance of the `Options` class in the model's `options` module.
    options: Any
    seed: int
    report_progress: Callable[[str], None]
    # `build_dataset` returns the result of this function on its `Dataset`.
    prepare_dataset: Callable[[Any], Any] = lambda dataset: dataset


@dataclass(frozen=True, kw_only=True)
class ValidationRows:
    """A new model's loss on each validation row, before any refit on them, to compare it with another version."""

    # What a mean of `losses` is. Lower is better.
    measure: str
    # Ascending event times.
    ts: NDArray[np.int64]
    losses: NDArray[np.floating]
    # Returns another version's loss on each row, or raises `ModelError`.
    compute_losses: Callable[[OnnxModel], NDArray[np.floating]]
    # A comparison on fewer rows decides nothing.
    min_row_count: int = 200


@dataclass(frozen=True)
class TrainingResult:
    """A trained model: its ONNX `files` by name, and the contents of its `model.json`.

    `scores` holds the metric `metric_name` on the validation set for "model", "fallback" and any other baseline. For a
    baseline that covers only some rows, the model's score on those rows is under `format_paired_score_key(baseline)`.
    """

    files: dict[str, bytes]
    feature_names: list[str]
    parameters: dict[str, Any]
    metric_name: str
    scores: dict[str, float]
    higher_is_better: bool = False
    extra_metrics: dict[str, Any] = field(default_factory=dict)
    # Without them, the model replaces an active version only through a shadow.
    validation_rows: ValidationRows | None = None


def format_paired_score_key(baseline: str) -> str:
    """Return the key in `TrainingResult.scores` of the model's score on the rows that `baseline` covers."""
    return f"model where {baseline} is given"
