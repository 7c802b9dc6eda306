"""Promotes a model version unless its live or validation error shows that it is worse than the active one."""

from contextlib import closing, suppress
from typing import NamedTuple, cast

import msgspec
import redis

from curbcast.models.evaluation.comparison import Comparison, compare_live_errors
from curbcast.models.runtime.loader import require_model_directory
from curbcast.models.runtime.onnx_model import ModelMetadata
from curbcast.models.runtime.repository import ModelRepository
from curbcast.models.runtime.rollout import ModelRollout
from curbcast.schemas.accuracy import ACCURACY_KEY, decode_hourly_errors
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.redis_client import make_redis_client

WORSE_EXIT_STATUS = 3
UNDECIDED_EXIT_STATUS = 4
_REDIS_TIMEOUT_S = 5


class PromotionOutcome(NamedTuple):
    exit_status: int
    message: str


def promote_unless_worse(
    settings: Settings, task_name: str, reference: str | None, is_forced: bool, needs_evidence: bool
) -> PromotionOutcome:
    """Promote the version `reference` of `task_name`, by default the shadow.

    Unless `is_forced`, a version that is measurably worse is refused. With `needs_evidence`, so is one that has no
    comparison in its favour, and having no shadow is not an error.
    """
    repository = ModelRepository(require_model_directory(settings), task_name)
    aliases = repository.read_aliases()
    reference = reference or aliases.shadow
    if reference is None and needs_evidence:
        return PromotionOutcome(0, f"{task_name} has no shadow.")
    rollout = ModelRollout(settings, task_name)
    if is_forced or reference in (None, FALLBACK) or repository.resolve_version(reference) == aliases.active:
        return PromotionOutcome(0, rollout.promote_version(reference))
    metadata = repository.read_metadata(repository.resolve_version(reference))
    model_id = f"{task_name}@{metadata.version}"
    active_id = f"{task_name}@{aliases.active}" if aliases.active else FALLBACK
    comparison, finding = _find_comparison(settings, metadata, model_id, active_id)
    if comparison and comparison.is_measurably_worse:
        return PromotionOutcome(
            WORSE_EXIT_STATUS, f"{finding}\nIt is worse, and was not promoted. --force promotes it."
        )
    if needs_evidence and (comparison is None or comparison.loss > comparison.rival_loss):
        return PromotionOutcome(UNDECIDED_EXIT_STATUS, f"{finding}\nIt was not promoted.")
    return PromotionOutcome(0, f"{finding}\n{rollout.promote_version(metadata.version)}")


def _find_comparison(
    settings: Settings, metadata: ModelMetadata, model_id: str, active_id: str
) -> tuple[Comparison | None, str]:
    """Return the live comparison with `active_id`, or else the one in `metadata`, and a sentence about it."""
    problem = "Redis cannot be read"
    with suppress(redis.RedisError), closing(make_redis_client(settings, _REDIS_TIMEOUT_S)) as client:
        rows = decode_hourly_errors(cast(list[bytes], client.hvals(settings.key(ACCURACY_KEY))))
        task_rows = [row for row in rows if row.task == metadata.task]
        by_reward = metadata.validation["higher_is_better"]
        if live_comparison := compare_live_errors(task_rows, model_id, active_id, by_reward):
            return live_comparison, f"Live, {model_id} has {live_comparison.describe()}."
        problem = "too few labels have arrived while it was the shadow"
    comparison = msgspec.convert(metadata.validation.get("comparison"), Comparison | None)
    if comparison and comparison.rival_id == active_id:
        return comparison, f"On validation rows, {model_id} has {comparison.describe()}."
    return None, f"{model_id} cannot be compared with {active_id}: {problem}."
