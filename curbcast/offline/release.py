"""Stores a new model version, and activates it unless it is worse than what it would replace."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal
from zoneinfo import ZoneInfo

import msgspec
import polars as pl

from curbcast.models.evaluation.comparison import Comparison, compare_losses
from curbcast.models.runtime.loader import create_warmed_up_model, require_model_directory
from curbcast.models.runtime.onnx_model import ModelError, ModelMetadata, OnnxModel
from curbcast.models.runtime.repository import ModelRepository
from curbcast.models.training.job import ValidationRows, format_paired_score_key
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import DAY, SECOND, Settings
from curbcast.schemas.storage import StorageError

# The baselines that a user already has.
BASELINE_DISPLAY_NAMES = {FALLBACK: "the fallback", "router": "the router", "current_eta_s": "your own ETA"}

type ReleaseStatus = Literal["active", "shadow", "inactive"]


@dataclass(frozen=True, kw_only=True)
class Release:
    """A stored version. `notes` explain its `status`, and name what the user may have overlooked."""

    metadata: ModelMetadata = field(repr=False)
    location: str
    status: ReleaseStatus
    notes: list[str]

    @property
    def version(self) -> str:
        return self.metadata.version

    @property
    def scores(self) -> pl.DataFrame:
        """The validation score of the model and of each baseline, in a column that is named after the measure."""
        validation = self.metadata.validation
        scores = validation["scores"]
        return pl.DataFrame({"source": list(scores), validation["measure"]: list(scores.values())}, strict=False)


def find_better_baselines(validation: Mapping[str, Any]) -> list[str]:
    """Return the display names of the baselines that beat the model in `validation`, a `model.json` section."""
    scores = validation["scores"]
    better_baselines = []
    for name, display_name in BASELINE_DISPLAY_NAMES.items():
        baseline_score = scores.get(name)
        if baseline_score is None:
            continue
        model_score = scores.get(format_paired_score_key(name), scores[MODEL_SOURCE])
        if model_score is None:
            is_baseline_better = True
        elif validation["higher_is_better"]:
            is_baseline_better = baseline_score > model_score
        else:
            is_baseline_better = baseline_score < model_score
        if is_baseline_better:
            better_baselines.append(display_name)
    return better_baselines


def release_model_version(
    metadata: ModelMetadata,
    files: Mapping[str, bytes],
    bootstrap: bytes | None,
    validation_rows: ValidationRows | None,
    settings: Settings,
    is_candidate: bool,
) -> Release:
    """Store `metadata`, `files` and `bootstrap` as a new version in the directory `settings.models`.

    Unless `is_candidate`, it becomes active if it is no worse than the active version on those `validation_rows` that
    the latter has not seen, or than the fallback if that serves. If the rows do not decide, it becomes the shadow.
    """
    create_warmed_up_model(metadata, files)
    repository = ModelRepository(require_model_directory(settings), metadata.task)
    notes: list[str] = []
    active_version = repository.read_aliases().active
    active_model = None
    try:
        active_model = _load_active_model(repository, active_version, metadata) if active_version else None
    except StorageError:
        raise
    except CurbcastError as error:
        notes.append(
            f"The active version cannot be compared with it: {error}. `curbcast models promote` replaces that."
        )
        is_candidate = True
    comparison = None
    if active_model:
        notes += _describe_omitted_history(metadata, active_model, settings)
        if comparison := _compare_on_unseen_rows(validation_rows, active_model):
            metadata.validation["comparison"] = msgspec.to_builtins(comparison)
            notes.append(f"On validation rows that neither was fitted to, it has {comparison.describe()}.")
    better_baselines = find_better_baselines(metadata.validation)
    if better_baselines:
        notes.append(f"On validation data it lost to {' and '.join(better_baselines)}.")
    loses_to_fallback = BASELINE_DISPLAY_NAMES[FALLBACK] in better_baselines
    status = "inactive" if is_candidate else _choose_status(active_model, comparison, loses_to_fallback)
    if active_model and not comparison and not is_candidate:
        notes.append(f"Too few validation rows are new to {active_model.model_id} to compare the two versions.")
    version = repository.add_version(metadata, files, bootstrap)
    metadata = repository.read_metadata(version)
    if status != "inactive":
        with repository.edit_aliases() as aliases:
            if status == "active" and aliases.active != active_version:
                notes.append("Another version became active meanwhile, and this one was not compared with it.")
                status = "shadow"
            if status == "active":
                aliases.promote_version(version)
            else:
                aliases.shadow = version
    return Release(metadata=metadata, location=repository.directory.get_location(version), status=status, notes=notes)


def _load_active_model(repository: ModelRepository, version: str, new_metadata: ModelMetadata) -> OnnxModel:
    """Return `version`. Raises `CurbcastError` if workers could not run both it and the version of `new_metadata`."""
    metadata = repository.read_metadata(version)
    if metadata.conditions != new_metadata.conditions:
        names = [name for name, value in metadata.conditions.items() if new_metadata.conditions.get(name) != value]
        raise CurbcastError(f"it was trained with another `{'` and `'.join(names)}`")
    for name, signature in metadata.definitions.items():
        if new_metadata.definitions.get(name, signature).fingerprint != signature.fingerprint:
            raise CurbcastError(f"it was trained with another definition of `{name}`")
    return create_warmed_up_model(metadata, repository.read_onnx_files(metadata))


def _compare_on_unseen_rows(rows: ValidationRows | None, active_model: OnnxModel) -> Comparison | None:
    if rows is None:
        return None
    is_unseen = (rows.ts >= active_model.metadata.trained_until) | (rows.ts < active_model.metadata.trained_from)
    if is_unseen.sum() < rows.min_row_count:
        return None
    try:
        rival_losses = rows.compute_losses(active_model)
    except ModelError, KeyError:
        # It reads an input that these rows lack.
        return None
    return compare_losses(active_model.model_id, rows.measure, rows.losses[is_unseen], rival_losses[is_unseen])


def _choose_status(
    active_model: OnnxModel | None, comparison: Comparison | None, loses_to_fallback: bool
) -> ReleaseStatus:
    if comparison:
        if comparison.loss <= comparison.rival_loss:
            return "active"
        return "inactive" if comparison.is_measurably_worse else "shadow"
    if loses_to_fallback:
        return "inactive"
    return "shadow" if active_model else "active"


def _describe_omitted_history(metadata: ModelMetadata, active_model: OnnxModel, settings: Settings) -> list[str]:
    if metadata.trained_from < active_model.metadata.trained_from + DAY:
        return []
    start, earlier_start = (
        datetime.fromtimestamp(trained.trained_from / SECOND, ZoneInfo(settings.timezone)).date()
        for trained in (metadata, active_model.metadata)
    )
    return [
        f"Its history starts on {start}, and that of {active_model.model_id} on {earlier_start}."
        " To train on both, name the earlier tables too."
    ]
