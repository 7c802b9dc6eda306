"""The dataset of an order's ETA: all promises, a sample of the updates, and augmented copies of both."""

from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from curbcast.features.eta.requests import NOT_ENDED, EtaEvents
from curbcast.features.eta.snapshots import hash_order_id
from curbcast.models.eta.feature_batch import Array
from curbcast.models.eta.label_join import merge_small_batches
from curbcast.models.evaluation.metrics import compute_mae
from curbcast.models.order_eta.augmentation import (
    AUGMENTED_ROW_SHARD,
    ColumnGroups,
    add_masked_requests,
    add_synthetic_updates,
)
from curbcast.models.training.dataset import Dataset, build_dataset
from curbcast.models.training.job import TrainingJob

# The total weight of all updates, relative to that of all promises.
_TOTAL_UPDATE_WEIGHT = 0.5
_AUGMENTED_ROW_WEIGHT = 0.5
# `log_offset_s` as a fraction of the median label.
_LOG_OFFSET_FRACTION = 0.4
_MAX_SAMPLE_ROWS = 50_000


@dataclass(frozen=True, kw_only=True)
class OrderDataset:
    """A `Dataset` with sample weights, masked features, and the labels of MSTN4PAT's auxiliary tasks."""

    dataset: Dataset
    # The columns of `x`.
    feature_names: tuple[str, ...]
    # The `hash_order_id` of every labelled order, sorted, and the event time of each one's outcome.
    order_hashes: Array
    outcome_times_ms: Array
    # These features are missing in every row of `x`.
    masked_features: frozenset[str] = frozenset()

    @cached_property
    def x(self) -> Array:
        """The feature matrix."""
        is_masked = [name in self.masked_features for name in self.feature_names]
        return np.where(is_masked, np.float32("nan"), self.dataset.features.x)

    @property
    def label_s(self) -> Array:
        return self.dataset.label_s

    @cached_property
    def is_promise(self) -> Array:
        is_promise: Array = self.dataset.features.kinds == 0
        return is_promise

    @cached_property
    def is_original(self) -> Array:
        """The mask of the rows that augmentation did not add."""
        is_original: Array = np.asarray(self.dataset.features.shard) != AUGMENTED_ROW_SHARD
        return is_original

    @property
    def order_count(self) -> int:
        return int((self.is_promise & self.is_original).sum())

    @cached_property
    def sample_weights(self) -> Array:
        """The weight of each row. Their mean is 1."""
        promise_count = int(self.is_promise.sum())
        update_count = len(self.dataset) - promise_count
        update_weight = min(1.0, _TOTAL_UPDATE_WEIGHT * promise_count / max(1, update_count))
        weights = np.where(self.is_promise, 1, update_weight) * np.where(self.is_original, 1, _AUGMENTED_ROW_WEIGHT)
        normalized: Array = (weights / weights.mean()).astype(np.float32)
        return normalized

    @cached_property
    def median_label_s(self) -> float:
        """The median label of the promises, at least 1."""
        return max(1.0, float(np.median(self.label_s[self.is_promise])))

    @property
    def log_offset_s(self) -> float:
        """The offset that is added to a label before its logarithm is taken."""
        return _LOG_OFFSET_FRACTION * self.median_label_s

    def split_by_time(self, validation_fraction: float) -> tuple[OrderDataset, OrderDataset]:
        """Return the training set and the validation set, which is the last `validation_fraction` of the rows.

        The validation set has no augmented rows, and the training set has no outcome from the validation period.
        """
        train_rows, validation_rows = self.dataset.split_by_time(validation_fraction)
        is_known = self.outcome_times_ms < validation_rows.ts[0]
        train_set = replace(
            self,
            dataset=train_rows,
            order_hashes=self.order_hashes[is_known],
            outcome_times_ms=self.outcome_times_ms[is_known],
        )
        validation_set = replace(self, dataset=validation_rows)
        return train_set, replace(validation_set, dataset=validation_rows.select_rows(validation_set.is_original))

    def select_promises(self) -> OrderDataset:
        """Return the dataset without its updates."""
        return replace(self, dataset=self.dataset.select_rows(self.is_promise))

    def mask_features(self, names: Collection[str]) -> OrderDataset:
        """Return the dataset with the features `names` also missing in every row."""
        return replace(self, masked_features=self.masked_features | frozenset(names))

    def select_features(self, names: Sequence[str]) -> Array:
        """Return the columns `names` of `x`."""
        return self.x[:, [self.feature_names.index(name) for name in names]]

    def sample_features(self) -> Array:
        """Return a bounded number of evenly spaced rows of `x`."""
        stride = 1 + len(self.x) // _MAX_SAMPLE_ROWS
        return self.x[::stride]

    def compute_weighted_mae_s(self, eta_s: Array) -> float:
        """Return the MAE of `eta_s`, which has one prediction for each row, under `sample_weights`."""
        return compute_mae(eta_s, self.label_s, self.sample_weights)

    def compute_waiting_labels_s(self) -> Array:
        """Return the seconds until the outcome of each order in each row's sequence; NaN for padding or no outcome."""
        waiting_hashes = self.dataset.features.extra_inputs["waiting_codes"]
        indices = np.searchsorted(self.order_hashes, waiting_hashes).clip(max=len(self.order_hashes) - 1)
        labels_s = (self.outcome_times_ms[indices] - self.dataset.ts[:, None]).clip(0) / 1000
        known_labels_s: Array = np.where(self.order_hashes[indices] == waiting_hashes, labels_s, np.nan)
        return known_labels_s.astype(np.float32)


def build_order_dataset(
    job: TrainingJob, optional_groups: ColumnGroups, updates_per_promise: float, max_rows: int
) -> OrderDataset:
    """Replay the history of `job` into at most about `max_rows` rows, with about `updates_per_promise` sampled.

    Some augmented rows lack some of the snapshot's `optional_groups`.
    """
    rng = np.random.default_rng(job.seed)
    order_hashes = array("q")
    outcome_times_ms = array("q")

    def record_outcomes(batches: Iterable[EtaEvents]) -> Iterator[EtaEvents]:
        for events in batches:
            for key, ended_at_ms in zip(events.label_keys, events.labels["ended_at_ms"].tolist(), strict=True):
                if ended_at_ms != NOT_ENDED:
                    order_hashes.append(hash_order_id(key))
                    outcome_times_ms.append(ended_at_ms)
            yield events

    events = add_synthetic_updates(record_outcomes(merge_small_batches(job.scoring_events)), rng)
    events = _subsample_updates(events, updates_per_promise, rng)
    events = add_masked_requests(events, optional_groups, rng)
    dataset = build_dataset(replace(job, scoring_events=events), max_rows)
    sort_indices = np.argsort(order_hashes, kind="stable")
    return OrderDataset(
        dataset=dataset,
        feature_names=job.task.feature_names,
        order_hashes=np.array(order_hashes)[sort_indices],
        outcome_times_ms=np.array(outcome_times_ms)[sort_indices],
    )


def _subsample_updates(batches: Iterable[EtaEvents], updates_per_promise: float, rng: Generator) -> Iterator[EtaEvents]:
    promise_count = 0
    update_count = 0
    for events in batches:
        is_promise = events.requests.rows["kind"] == 0
        # Up to and including each request.
        promise_counts = promise_count + is_promise.cumsum()
        update_counts = update_count + (~is_promise).cumsum()
        is_kept = is_promise | (rng.random(len(is_promise)) * update_counts <= updates_per_promise * promise_counts)
        promise_count += int(is_promise.sum())
        update_count += int((~is_promise).sum())
        request_ranks, _ = events.compute_ranks()
        yield events.replace_requests(events.requests.select_rows(is_kept), request_ranks[is_kept])
