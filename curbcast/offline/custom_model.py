"""Exports training rows for a user's own ETA model, and imports that model's ONNX file as a version."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.eta.predictor import run_custom_model
from curbcast.models.eta.task import EtaTask
from curbcast.models.registry import TASK_SPECS
from curbcast.models.runtime.loader import check_compatibility, create_warmed_up_model
from curbcast.models.runtime.onnx_model import CUSTOM_VARIANT, ModelError, ModelMetadata, create_onnx_session
from curbcast.models.task import get_task_class
from curbcast.models.training.dataset import MAX_ROWS, Dataset, build_dataset
from curbcast.models.training.job import TrainingResult, ValidationRows
from curbcast.offline.training import TrainingReplay, build_model_metadata
from curbcast.schemas.atomic_write import open_atomic
from curbcast.schemas.errors import CurbcastError

VALIDATION_FRACTION = 0.2
# The prefixes keep feature and baseline columns distinct from all others.
INPUT_COLUMN_PREFIX = "x_"
_BASELINE_COLUMN_PREFIX = "rival_"
_PARQUET_METADATA_KEY = "curbcast"
_BOOTSTRAP_METADATA_KEY = "curbcast.bootstrap"
_VALIDATION_BATCH_SIZE = 4096


class CustomModel(NamedTuple):
    """What `release_model_version` takes for a user's own ONNX file."""

    metadata: ModelMetadata
    files: dict[str, bytes]
    bootstrap: bytes | None
    validation_rows: ValidationRows | None


def collect_training_rows(replay: TrainingReplay, path: Path | None = None, max_rows: int = MAX_ROWS) -> pl.DataFrame:
    """Return the labelled rows of `replay`, sampled above `max_rows`, and write them to Parquet at `path`, if given.

    The file's metadata holds the `ModelMetadata` and the bootstrap state of a model that is trained on these rows.
    """
    task_class = _get_eta_task_class(replay.task.spec.name)
    job = replay.create_job(CUSTOM_VARIANT)
    dataset = build_dataset(job, max_rows)
    features = dataset.features
    _, validation_set = dataset.split_by_time(VALIDATION_FRACTION)
    cutoff_ms = validation_set.ts[0]
    columns = {
        "id": dataset.key.tolist(),
        "kind": np.array(task_class.prediction_kinds)[features.kinds],
        "ts": dataset.ts,
        "known_at": dataset.label_ts,
        "split": np.select((dataset.ts >= cutoff_ms, dataset.label_ts < cutoff_ms), ("validation", "train"), "overlap"),
        "label_s": dataset.label_s,
        "is_imputed": dataset.is_imputed,
        "fallback_s": features.fallback_s,
    }
    for name, values in features.baselines.items():
        columns[_BASELINE_COLUMN_PREFIX + name] = values
    for name, values in zip(job.task.feature_names, features.x.astype(np.float32).T, strict=True):
        columns[INPUT_COLUMN_PREFIX + name] = values
    rows = pl.DataFrame(columns)
    if path is None:
        return rows
    untrained_result = TrainingResult(
        files={}, feature_names=list(job.task.feature_names), parameters={}, metric_name="MAE (s)", scores={}
    )
    metadata = build_model_metadata(replay, job, untrained_result)
    metadata.options = {}
    file_metadata = {
        _PARQUET_METADATA_KEY: msgspec.json.encode(metadata).decode(),
        _BOOTSTRAP_METADATA_KEY: msgspec.json.encode(replay.encode_bootstrap()).decode(),
    }
    with open_atomic(path) as file:
        rows.write_parquet(file, metadata=file_metadata)
    return rows


def import_custom_model(task_name: str, onnx_path: Path, rows_path: Path) -> CustomModel:
    """Check the ONNX file `onnx_path`, and score it on the validation rows of the export `rows_path`.

    Returns a new version of `task_name`, or raises `CurbcastError`.
    """
    task_class = _get_eta_task_class(task_name)
    metadata, bootstrap, validation_set = _read_validation_set(rows_path, task_class)
    check_compatibility(metadata, settings=None)
    files = {"model": onnx_path.read_bytes()}
    try:
        metadata.parameters = {"input": _find_matrix_input(files["model"], len(metadata.inputs))}
        model = create_warmed_up_model(metadata, files)
        x = validation_set.features.x
        offsets = range(0, len(x), _VALIDATION_BATCH_SIZE)
        eta_s = np.concatenate(
            [run_custom_model(model, x[offset : offset + _VALIDATION_BATCH_SIZE]) for offset in offsets]
        )
    except ModelError as error:
        raise CurbcastError(f"{onnx_path}: {error}") from None
    metadata.validation["scores"] = validation_set.compute_mae_scores(eta_s)
    # The predictor takes today's columns, which an export of an earlier release may lack.
    has_current_columns = tuple(metadata.inputs) == (*task_class.feature_names, *metadata.definitions)
    validation_set.features.declared_names = tuple(metadata.definitions)
    validation_rows = validation_set.build_validation_rows(eta_s, task_class) if has_current_columns else None
    return CustomModel(metadata, files, bootstrap, validation_rows)


def _find_matrix_input(content: bytes, column_count: int) -> str:
    """Return the name of the only input of the ONNX file `content`, which must take `column_count` columns."""
    session, input_names, _ = create_onnx_session(content)
    signatures = [(node.type, node.shape) for node in session.get_inputs()]
    if len(signatures) != 1 or not _is_float_matrix(*signatures[0], column_count):
        raise ModelError(
            f"it must take one float32 input of any number of rows and {column_count} columns, not {signatures}"
        )
    return input_names[0]


def _is_float_matrix(onnx_type: str, shape: list[int | str | None], column_count: int) -> bool:
    static_sizes = [size if isinstance(size, int) else None for size in shape]
    return onnx_type == "tensor(float)" and static_sizes in ([None, column_count], [None, None])


def _read_validation_set(path: Path, task_class: type[EtaTask]) -> tuple[ModelMetadata, bytes | None, Dataset]:
    try:
        with path.open("rb") as file:
            file_metadata = pl.read_parquet_metadata(file)
        metadata = msgspec.json.decode(file_metadata[_PARQUET_METADATA_KEY], type=ModelMetadata)
        bootstrap = msgspec.json.decode(file_metadata.get(_BOOTSTRAP_METADATA_KEY, "null"), type=bytes | None)
        if metadata.task != task_class.spec.name:
            raise CurbcastError(f"{path} holds rows of {metadata.task}, not of {task_class.spec.name}")
        rows = pl.scan_parquet(path.resolve(), glob=False)
        table = rows.filter(split="validation", kind=task_class.prediction_kinds[0]).collect()
        dataset = _convert_to_dataset(table, metadata.inputs)
    except KeyError, msgspec.DecodeError, pl.exceptions.PolarsError:
        raise CurbcastError(f"{path} was not written by `curbcast train --export-rows`") from None
    if not len(dataset):
        raise CurbcastError(f"{path} has no validation rows; export a longer history")
    return metadata, bootstrap, dataset


def _convert_to_dataset(table: pl.DataFrame, input_names: list[str]) -> Dataset:
    baselines: dict[str, Array] = {
        name.removeprefix(_BASELINE_COLUMN_PREFIX): table[name].to_numpy()
        for name in table.columns
        if name.startswith(_BASELINE_COLUMN_PREFIX)
    }
    features = EtaFeatureBatch(
        x=table.select(INPUT_COLUMN_PREFIX + name for name in input_names).to_numpy(),
        fallback_s=table["fallback_s"].to_numpy(),
        # An export has no scales or shards, and validation reads neither.
        fallback_scale_s=np.zeros(len(table)),
        shard=np.zeros(len(table), int),
        baselines=baselines,
    )
    return Dataset(
        features=features,
        ts=table["ts"].to_numpy(),
        label_ts=table["known_at"].to_numpy(),
        label_s=table["label_s"].to_numpy(),
        key=table["id"].to_numpy(),
        is_imputed=table.get_column("is_imputed", default=pl.repeat(False, len(table), eager=True)).to_numpy(),
    )


def _get_eta_task_class(task_name: str) -> type[EtaTask]:
    task_class = get_task_class(task_name)
    if not issubclass(task_class, EtaTask):
        eta_task_names = [name for name in TASK_SPECS if issubclass(get_task_class(name), EtaTask)]
        raise CurbcastError(f"a custom model is supported for {', '.join(eta_task_names)}, not for {task_name}")
    return task_class
