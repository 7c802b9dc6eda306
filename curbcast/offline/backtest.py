"""Runs the live engine over history, writes the predictions to files, and evaluates each task."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from curbcast.features.eta.declared.columns import format_failure_counter_name
from curbcast.models.evaluation.report import ReportSection
from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.models.runtime.loader import load_model, require_model_directory
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.runtime.repository import ModelRepository
from curbcast.models.runtime.training_area import MAX_DISTANCE_KM
from curbcast.models.task import DeployedModels, PredictionTask
from curbcast.offline.replay_utils import reduce_gc_frequency
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.batch import EventBatch, get_history_start_ms
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import FALLBACK, FEATURE_LOG_TOPIC, Prediction
from curbcast.schemas.settings import MINUTE, Settings
from curbcast.streams.engine import Engine

_encode_lines = msgspec.json.Encoder().encode_lines


class TaskResult(Struct):
    """One task's part of `report.json`: its number of predictions by model id, and their evaluation."""

    predictions: dict[str, int]
    review: ReportSection


class BacktestReport(Struct):
    """The content of `report.json`. It covers the predictions from `start` until `end`."""

    timezone: str
    start: int
    end: int
    events: int
    # The number of rejected events, by reason.
    refused: dict[str, int]
    tasks: dict[str, TaskResult]


def load_backtest_models(
    settings: Settings, task_names: list[str], version_overrides: list[str]
) -> dict[str, DeployedModels]:
    """Return the active version of each of `task_names`, without shadows.

    An item "task@version" in `version_overrides` selects another version, or the fallback.
    """
    references = {}
    for override in version_overrides:
        name, _, reference = override.partition("@")
        if name not in task_names or not reference:
            raise CurbcastError(f"--use takes MODEL@VERSION for {', '.join(task_names)}; not {override!r}")
        references[name] = reference
    return {name: DeployedModels(_load_version(settings, name, references.get(name))) for name in task_names}


def run_backtest(
    batches: Iterable[EventBatch],
    settings: Settings,
    models: Mapping[str, DeployedModels],
    start_ms: int,
    output_directory: Path,
) -> BacktestReport:
    """Run the tasks in `models` over `batches`, and evaluate their predictions from `start_ms` on.

    Writes one file for every prediction topic into `output_directory`; it is empty if the task did not run.
    """
    # With `refresh` off, timers would only update the online store, which a backtest does not have.
    engine = Engine(settings, task_names=models, fires_timers=settings.refresh_ms is not None)
    rejected_counts: Counter[str] = Counter()
    event_count = 0
    first_event_ms = 0
    end_ms = 0
    with reduce_gc_frequency(), ExitStack() as stack:
        topics = [*PREDICTION_TOPICS, FEATURE_LOG_TOPIC] if settings.log_features else PREDICTION_TOPICS
        files = {topic: stack.enter_context((output_directory / f"{topic}.jsonl").open("wb")) for topic in topics}
        recorders = {name: _TaskRecorder(task, start_ms, files[task.spec.topic]) for name, task in engine.tasks.items()}
        for batch in batches:
            if end_ms <= start_ms < batch.watermark_ms:
                # The warm-up ends with this batch, and its drift checks are not reported.
                for task in engine.tasks.values():
                    task.drift_monitor.reset_counts()
            outputs = engine.process_batch(batch, models)
            engine.discard_changes()
            first_event_ms = first_event_ms or get_history_start_ms(batch)
            end_ms = batch.watermark_ms
            event_count += len(batch.pings) + len(batch.envelopes)
            rejected_counts.update(reason for _, reason in outputs.rejected_events)
            if feature_logs := [record for record in outputs.feature_logs if record.ts >= start_ms]:
                files[FEATURE_LOG_TOPIC].write(_encode_lines(feature_logs))
            for name, events in outputs.scoring_events.items():
                recorders[name].record_batch(events, outputs.predictions[engine.tasks[name].spec.topic])
    report_start_ms = max(start_ms, first_event_ms)
    return BacktestReport(
        timezone=settings.timezone,
        start=report_start_ms,
        end=end_ms,
        events=event_count,
        refused=dict(rejected_counts),
        tasks={
            name: recorder.build_result(models[name].active, report_start_ms) for name, recorder in recorders.items()
        },
    )


class _TaskRecorder:
    """Writes the predictions of `task` from `start_ms` on to `file`, and passes them to the task's evaluator."""

    def __init__(self, task: PredictionTask, start_ms: int, file: BinaryIO) -> None:
        self._task = task
        self._start_ms = start_ms
        self._file = file
        self._evaluator = task.create_backtest_evaluator(start_ms)
        self._counts_by_model: Counter[str] = Counter()

    def record_batch(self, events: list[Any], predictions: list[Prediction]) -> None:
        if self._evaluator:
            self._evaluator.observe_batch(events, predictions)
        get_event_time = self._task.spec.get_event_time
        predictions = [prediction for prediction in predictions if get_event_time(prediction) >= self._start_ms]
        self._file.write(_encode_lines(predictions))
        self._counts_by_model.update(prediction.model for prediction in predictions)

    def build_result(self, model: OnnxModel | None, report_start_ms: int) -> TaskResult:
        section = self._evaluator.build_report_section() if self._evaluator else ReportSection()
        if model is None and any(MODEL_SOURCE in table for table in section.tables.values()):
            section.notes.append("No trained model is in service, so `model` stands for the fallback.")
        if model and report_start_ms + MINUTE < model.metadata.trained_until:
            section.notes.append(
                f"{model.model_id} was trained on data from after the start, so these metrics are optimistic."
                " Give `train --until` and `backtest --from` the same time."
            )
        for feature in self._task.declared_features.derived_features:
            counter_name = format_failure_counter_name(self._task.spec.name, feature.name)
            if failure_count := self._task.context.diagnostic_counts[counter_name]:
                section.notes.append(f"The derived feature {feature.name} failed on {failure_count:,} requests.")
        monitor = self._task.drift_monitor
        if monitor.drift_counts:
            counts = ", ".join(f"{name} ({count})" for name, count in monitor.drift_counts.most_common())
            section.notes.append(f"Drifting inputs, and in how many of {monitor.check_count} checks: {counts}.")
        if model and (error_count := self._task.get_model_error_count(model.model_id)):
            section.notes.append(f"{model.model_id} failed on {error_count:,} batches, which the fallback scored.")
        if model and (distant_count := self._task.get_distant_request_count()):
            section.notes.append(
                f"The fallback answered {distant_count:,} requests that were more than {MAX_DISTANCE_KM} km from the"
                f" training area of {model.model_id}."
            )
        return TaskResult(predictions=dict(self._counts_by_model), review=section)


def _load_version(settings: Settings, task_name: str, reference: str | None) -> OnnxModel | None:
    """Return the version `reference`, by default the active one. None stands for the fallback."""
    if reference == FALLBACK or (reference is None and settings.models is None):
        return None
    repository = ModelRepository(require_model_directory(settings), task_name)
    version = repository.resolve_version(reference) if reference else repository.read_aliases().active
    return load_model(repository, version, settings) if version else None
