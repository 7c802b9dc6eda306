"""`TaskSpec`: the one registration of a model. It is quick to import, so clients and `--help` can use it."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from curbcast.schemas.predictions import Prediction
from curbcast.schemas.settings import Settings


@dataclass(frozen=True, kw_only=True)
class TaskSpec[P: Prediction]:
    """Topics, commands, client types, JSON schemas and the demo derive from these fields."""

    # The model's name in settings, commands and model directories.
    name: str
    # The package with the modules `task`, `options` and `trainer`, each imported on first use.
    package: str
    # The name of the `Task` subclass in the module `task`.
    task_class_name: str
    # The output topic, without the prefix.
    topic: str
    record_type: type[P]
    # The field of `record_type` that is the Kafka key.
    key_field: str
    # The field of `record_type` that holds its event time.
    time_field: str = "ts"
    # Returns whether a record only refreshes an earlier one with its key, so that its id depends on timing.
    is_update: Callable[[P], bool] = lambda _: False
    # True for a model that a release added, so a deployment's ACLs and its running workers may predate it. Unless
    # `predict` names such a model, a worker that cannot write its topic runs without it.
    is_optional: bool = False
    # The model predicts nothing without one of these history tables.
    required_tables: tuple[str, ...]
    # Replaces `required_tables` if they depend on the settings.
    select_required_tables: Callable[[Settings], tuple[str, ...]] | None = None
    # The simulated history tables on which the demo's model is trained.
    demo_tables: tuple[str, ...]
    # Returns one line about a record, for the demo and for `tail`.
    summarize_record: Callable[[P], str]

    def get_required_tables(self, settings: Settings) -> tuple[str, ...]:
        """Return the history tables of which the model needs one under `settings`."""
        return self.select_required_tables(settings) if self.select_required_tables else self.required_tables

    def import_options(self) -> ModuleType:
        """Return the module with `VARIANTS` (name to description; the first is the default) and `Options`."""
        return import_module(f"{self.package}.options")

    def import_trainer(self) -> ModuleType:
        """Return the module with `train_model`, which may import PyTorch."""
        return import_module(f"{self.package}.trainer")

    def get_event_time(self, record: P) -> int:
        """Return the value of `time_field` in `record`, in epoch milliseconds."""
        timestamp_ms: int = getattr(record, self.time_field)
        return timestamp_ms


def format_eta(eta_s: float, low_s: float, high_s: float) -> str:
    """Format the estimate `eta_s` and its prediction interval, `low_s` to `high_s`, in minutes."""
    return f"{eta_s / 60:.1f} min ({low_s / 60:.0f} to {high_s / 60:.0f})"
