"""`train` and `build_training_rows`."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from curbcast.models.registry import get_task_spec
from curbcast.models.runtime.repository import ModelRepository
from curbcast.models.training.dataset import MAX_ROWS
from curbcast.notebook.arguments import Time, convert_time, open_history
from curbcast.offline.custom_model import collect_training_rows
from curbcast.offline.history import History
from curbcast.offline.progress import open_status_line, print_rejected_counts
from curbcast.offline.release import Release, release_model_version
from curbcast.offline.training import TrainingReplay, build_model_metadata, require_training_extra
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings, format_option_name
from curbcast.schemas.storage import open_directory

_MAX_SEED = 2**31 - 1


def train(
    model: str,
    *,
    until: Time | None = None,
    variant: str | None = None,
    seed: int = 0,
    candidate: bool = False,
    options: Mapping[str, object] | None = None,
    settings: Settings | None = None,
    **arguments: Any,
) -> Release:
    """Train `variant` of `model` on the tables in `arguments` before `until`, and store it in the setting `models`.

    `options` are the model's own, such as `{"huber_omega": 0.6}`. Unless it is a `candidate`, the version becomes
    active if it is no worse than the one that serves. Raises `CurbcastError` for a problem that the caller can fix.
    """
    options_module = get_task_spec(model).import_options()
    if variant is not None and variant not in options_module.VARIANTS:
        raise CurbcastError(f"{model} has no variant {variant!r}; it has {', '.join(options_module.VARIANTS)}")
    if not 0 <= seed <= _MAX_SEED:
        raise CurbcastError(f"--seed must be from 0 to {_MAX_SEED}, not {seed}")
    parsed_options = _parse_options(model, options or {})
    with open_history(settings, arguments) as history, open_status_line() as progress:
        replay = _create_replay(model, history, until)
        if history.settings.models is None:
            raise CurbcastError("set the model directory with --models")
        require_training_extra()
        from curbcast.models.training.runner import run_trainer

        # Create the directory first, so that a permission error does not waste a training run.
        ModelRepository(open_directory(history.settings.models), model).check_writable()
        job = replay.create_job(variant, seed, parsed_options, progress)
        try:
            result = run_trainer(job)
        finally:
            print_rejected_counts(replay.rejected_counts)
    metadata = build_model_metadata(replay, job, result)
    bootstrap = replay.encode_bootstrap()
    return release_model_version(metadata, result.files, bootstrap, result.validation_rows, history.settings, candidate)


def build_training_rows(
    model: str,
    *,
    until: Time | None = None,
    out: str | Path | None = None,
    max_rows: int | None = MAX_ROWS,
    settings: Settings | None = None,
    **arguments: Any,
) -> pl.DataFrame:
    """Return the labelled point-in-time rows of the ETA `model` for the tables in `arguments` before `until`.

    With `out`, they are also written to that Parquet file, which `curbcast models add` takes. Above `max_rows`,
    they are a uniform sample of the orders or trips; None keeps all.
    """
    if max_rows is not None and max_rows < 1:
        raise CurbcastError(f"`max_rows` must be positive or None, not {max_rows}")
    with open_history(settings, arguments) as history:
        replay = _create_replay(model, history, until)
        rows = collect_training_rows(replay, Path(out) if out else None, max_rows or sys.maxsize)
    print_rejected_counts(replay.rejected_counts)
    return rows


def _create_replay(model: str, history: History, until: Time | None) -> TrainingReplay:
    required_tables = get_task_spec(model).get_required_tables(history.settings)
    if not history.has_any_table(required_tables):
        raise CurbcastError(f"{model} needs {' or '.join(map(format_option_name, required_tables))}")
    return TrainingReplay(model, history.iter_batches(convert_time(until, history.settings)), history.settings)


def _parse_options(model: str, values: Mapping[str, object]) -> msgspec.Struct:
    options_type: type[msgspec.Struct] = get_task_spec(model).import_options().Options
    # Each value is converted on its own first, so that an error names its option.
    for name, value in values.items():
        if name not in options_type.__struct_fields__:
            raise CurbcastError(f"{format_option_name(name)} is not an option of {model}")
        try:
            msgspec.convert({name: value}, options_type, strict=False)
        except msgspec.ValidationError as error:
            reason, _, _ = str(error).partition(" - at ")
            raise CurbcastError(f"{format_option_name(name)}: {reason}") from None
    return msgspec.convert(values, options_type, strict=False)
