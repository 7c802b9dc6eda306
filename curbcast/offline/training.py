"""Replays history for a trainer, and builds the metadata of the trained model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib.util import find_spec
from typing import Any

import msgspec

from curbcast.features.bootstrap import Bootstrap, export_seed_records
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.models.runtime.onnx_model import ModelMetadata
from curbcast.models.training.job import TrainingJob, TrainingResult
from curbcast.offline.area_sampler import create_area_sampler
from curbcast.offline.drift_sampler import DriftSampler
from curbcast.offline.replay_utils import reduce_gc_frequency
from curbcast.schemas.batch import EventBatch, get_history_start_ms
from curbcast.schemas.catalog import OD_COUNTS_TABLE
from curbcast.schemas.errors import CurbcastError, format_install_hint
from curbcast.schemas.settings import Settings
from curbcast.streams.engine import Engine

_TRAINING_PACKAGES = ("torch", "onnx", "onnxscript", "lightgbm")


class TrainingReplay:
    """One pass of the engine over `batches` for the task `task_name`. It runs as a job's events are consumed."""

    def __init__(self, task_name: str, batches: Iterable[EventBatch], settings: Settings) -> None:
        self._batches = batches
        self._engine = Engine(settings, task_names=[task_name])
        self.task = self._engine.tasks[task_name]
        self.drift_sampler = DriftSampler(self.task)
        self.area_sampler = create_area_sampler(self.task)
        # The span of event time replayed so far.
        self.start_ms = 0
        self.end_ms = 0
        self.rejected_counts: Counter[str] = Counter()

    def create_job(
        self,
        variant: str | None = None,
        seed: int = 0,
        options: msgspec.Struct | None = None,
        progress: Callable[[str], None] = lambda _: None,
    ) -> TrainingJob:
        """Return the job for the task's trainer. `variant` and `options` default to the task's own defaults."""
        options_module = self.task.spec.import_options()
        return TrainingJob(
            scoring_events=self._iter_scoring_events(),
            context=self._engine.context,
            task=self.task,
            variant=variant or next(iter(options_module.VARIANTS)),
            options=options or options_module.Options(),
            seed=seed,
            report_progress=progress,
        )

    def encode_bootstrap(self) -> bytes | None:
        """Return the seeds of the replayed history, or None if it gives none."""
        # The OD counters always run, and are public, so only a model that is trained on them brings its own.
        has_counts = OD_COUNTS_TABLE in self.task.spec.required_tables
        seeds = export_seed_records(self._engine.context)
        seeds = [seed for seed in seeds if has_counts or seed.feature != OdCounterOperator.name]
        return msgspec.msgpack.encode(Bootstrap(self.end_ms, seeds)) if seeds else None

    def _iter_scoring_events(self) -> Iterator[Any]:
        with reduce_gc_frequency():
            for batch in self._batches:
                self.start_ms = self.start_ms or get_history_start_ms(batch)
                self.end_ms = batch.watermark_ms
                events = self._engine.apply_batch(batch).get(self.task.spec.name, [])
                self.rejected_counts.update(reason for _, reason in self._engine.take_rejected_events())
                self._engine.discard_changes()
                self.drift_sampler.observe_events(events)
                self.area_sampler.observe_events(events)
                yield from events


def create_training_job(
    task_name: str, batches: Iterable[EventBatch], settings: Settings, **job_arguments: Any
) -> TrainingJob:
    """Return a job over a new `TrainingReplay`. `job_arguments` are passed to its `create_job`."""
    return TrainingReplay(task_name, batches, settings).create_job(**job_arguments)


def require_training_extra() -> None:
    """Raise `CurbcastError` with installation instructions if a training dependency is missing."""
    if missing_packages := [package for package in _TRAINING_PACKAGES if find_spec(package) is None]:
        raise CurbcastError(f"training needs {', '.join(missing_packages)}: {format_install_hint('train')}")


def build_model_metadata(replay: TrainingReplay, job: TrainingJob, result: TrainingResult) -> ModelMetadata:
    """Return the metadata of the model `result`, which `job` trained on `replay`.

    The repository assigns the version name when it stores the model.
    """
    metadata = ModelMetadata(
        task=job.task.spec.name,
        version="new",
        variant=job.variant,
        features=list(result.feature_names),
        inputs=list(job.task.feature_names),
        conditions=job.task.get_compatibility_settings(job.context.settings),
        trained_from=replay.start_ms,
        trained_until=replay.end_ms,
        seed=job.seed,
        options=msgspec.to_builtins(job.options),
        validation={
            "measure": result.metric_name,
            "higher_is_better": result.higher_is_better,
            "scores": result.scores,
            "figures": result.extra_metrics,
        },
        parameters=result.parameters,
        references=replay.drift_sampler.compute_references(),
        definitions=job.task.declared_features.signatures,
        area=replay.area_sampler.build_area(),
    )
    # The JSON round trip converts numpy values, so the result equals what will be read from `model.json`.
    encoded = msgspec.json.encode(metadata, enc_hook=lambda value: value.tolist())
    return msgspec.json.decode(encoded, type=ModelMetadata)
