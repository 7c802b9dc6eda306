"""Samples ETA predictions, and builds their records for the feature log."""

from collections.abc import Callable, Iterable
from typing import Any

import mmh3

from curbcast.schemas.predictions import FeatureLog
from curbcast.schemas.queries import FeatureValues

_HASH_RANGE = 2**32

# Returns whether the prediction with an id is logged.
type PredictionSampler = Callable[[str], bool]


def create_prediction_sampler(share: float) -> PredictionSampler | None:
    """Return a sampler of `share` of the ids, or None if that is 0. Every process samples the same ids."""
    if not share:
        return None
    threshold = share * _HASH_RANGE
    return lambda prediction_id: mmh3.hash(prediction_id, signed=False) < threshold


def build_feature_logs(task_name: str, records: Iterable[Any], inputs: Iterable[FeatureValues]) -> list[FeatureLog]:
    """Return a log record for each of the ETA `records` of `task_name`, with its item of `inputs`."""
    return [
        FeatureLog(
            id=record.id,
            model=record.model,
            task=task_name,
            ts=record.ts,
            order_id=getattr(record, "order_id", None),
            courier_id=getattr(record, "courier_id", None),
            request_id=getattr(record, "request_id", None),
            eta_s=record.eta_s,
            features=features,
        )
        for record, features in zip(records, inputs, strict=True)
    ]
