"""The training data of an ETA task: point-in-time features, joined with their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast
from zlib import crc32

import numpy as np

from curbcast.features.eta.requests import NOT_ENDED, EtaEvents, EtaRequests, concatenate_requests
from curbcast.models.eta.entity_history import EntityHistory
from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch, concatenate_batches
from curbcast.models.eta.label_join import NO_SLOT, find_label_indexes, merge_small_batches
from curbcast.models.eta.task import EtaTask
from curbcast.models.evaluation.metrics import compute_mae
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.task import PredictionTask
from curbcast.models.training.censoring import MIN_IMPUTED_FRACTION, impute_end_times
from curbcast.models.training.job import TrainingJob, ValidationRows, format_paired_score_key
from curbcast.schemas.accuracy import MODEL_SOURCE
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import FALLBACK

MAX_ROWS = 1_000_000
# Bounds the memory of the intermediate arrays of `build_features`.
_FEATURE_CHUNK_SIZE = 4096
# The number of values of the hash by which keys are sampled.
_MAX_SAMPLING_INTERVAL = 2**32


@dataclass(frozen=True)
class Dataset:
    """One row for each labelled prediction request. `build_dataset` sorts them by `ts`."""

    features: EtaFeatureBatch
    # The event time of the request.
    ts: Array
    # The event time at which the label became known.
    label_ts: Array
    label_s: Array
    # The id of the order or the ride request.
    key: Array
    # True where the order or trip was still open at `label_ts`, so that `label_s` is a draw by `impute_end_times`.
    is_imputed: Array
    # The original values of the columns of `features.x` that a category encoding has replaced, by column index.
    category_codes: dict[int, Array] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ts)

    def select_rows(self, index: Array | slice) -> Dataset:
        """Return the rows at `index`, which is a slice, a boolean mask or an array of row indices."""
        return Dataset(
            features=self.features.select_rows(index),
            ts=self.ts[index],
            label_ts=self.label_ts[index],
            label_s=self.label_s[index],
            key=self.key[index],
            is_imputed=self.is_imputed[index],
            category_codes={column: codes[index] for column, codes in self.category_codes.items()},
        )

    def remove_outliers(self, max_ratio: float) -> Dataset:
        """Return the rows whose label is at most `max_ratio` times the median."""
        is_kept = self.label_s <= max_ratio * np.median(self.label_s)
        return self if is_kept.all() else self.select_rows(is_kept)

    def split_by_time(self, validation_fraction: float) -> tuple[Dataset, Dataset]:
        """Return the training set and the validation set, which is the last `validation_fraction` of the rows.

        A label that arrived in the validation period would leak that period, so in the training set it is imputed.
        """
        validation_start_ms = self.ts[int(len(self) * (1 - validation_fraction))]
        return self._censor_rows(int(validation_start_ms) - 1), self.select_rows(self.ts >= validation_start_ms)

    def compute_mae_scores(self, eta_s: Array) -> dict[str, float]:
        """Return `TrainingResult.scores` for the predictions `eta_s`, on the rows of the first prediction kind."""
        is_first_kind = self.features.kinds == 0
        eta_s = eta_s.clip(0)
        scores = {MODEL_SOURCE: compute_mae(eta_s[is_first_kind], self.label_s[is_first_kind])}
        for name, baseline_s in {FALLBACK: self.features.fallback_s, **self.features.baselines}.items():
            is_covered = is_first_kind & ~np.isnan(baseline_s)
            if is_covered.any():
                scores[name] = compute_mae(baseline_s[is_covered], self.label_s[is_covered])
                if (is_covered != is_first_kind).any():
                    scores[format_paired_score_key(name)] = compute_mae(eta_s[is_covered], self.label_s[is_covered])
        return scores

    def _censor_rows(self, cut_ms: int) -> Dataset:
        """Return the rows as a history that ends at `cut_ms` gives them."""
        is_closed = self.label_ts <= cut_ms
        is_open = (self.ts <= cut_ms) & ~is_closed
        is_first_kind = self.features.kinds == 0
        if (is_open & is_first_kind).sum() < MIN_IMPUTED_FRACTION * (is_closed & is_first_kind).sum():
            return self.select_rows(is_closed)
        rows = self.select_rows(is_closed | is_open)
        is_open = rows.label_ts > cut_ms
        _, first_rows, entities = np.unique(rows.key, return_index=True, return_inverse=True)
        started_at_ms = rows.ts[first_rows]
        ended_at_ms = started_at_ms + (rows.label_s[first_rows] * 1000).astype(np.int64)
        closed_at_ms = np.where(is_open[first_rows], NOT_ENDED, ended_at_ms)
        end_times_ms = impute_end_times(started_at_ms, closed_at_ms, np.zeros(len(first_rows), bool), cut_ms)[entities]
        return replace(
            rows,
            label_ts=np.minimum(rows.label_ts, cut_ms),
            label_s=np.where(is_open, (end_times_ms - rows.ts) / 1000, rows.label_s).astype(np.float32),
            is_imputed=is_open,
        ).select_rows(~is_open | (end_times_ms != NOT_ENDED))

    def build_validation_rows(self, eta_s: Array, task: PredictionTask | type[EtaTask]) -> ValidationRows:
        """Return the errors of `eta_s` on the rows of the first prediction kind. `task` runs another version."""
        is_first_kind = self.features.kinds == 0
        rows = self.select_rows(is_first_kind)
        # Another version has its own encoding.
        for column, codes in rows.category_codes.items():
            rows.features.x[:, column] = codes
        predictor = cast(EtaTask, task).predictor

        def compute_losses(model: OnnxModel) -> Array:
            losses: Array = np.abs(predictor.predict(model, rows.features).eta_s - rows.label_s)
            return losses

        losses = np.abs(eta_s[is_first_kind].clip(0) - rows.label_s)
        return ValidationRows(measure="MAE (s)", ts=rows.ts, losses=losses, compute_losses=compute_losses)


def build_dataset(job: TrainingJob, max_rows: int = MAX_ROWS) -> Dataset:
    """Replay the history of `job`, and return its labelled requests. Raise `CurbcastError` if there are none.

    The requests of orders or trips that are still open at the end get imputed labels, unless those are few.
    Above about `max_rows`, the result is a uniform sample of the orders or ride requests, by a hash of their id.
    """
    task = job.task
    assert isinstance(task, EtaTask)
    builder = _DatasetBuilder(task, max_rows)
    for events in merge_small_batches(job.scoring_events):
        builder.add_events(events)
    dataset: Dataset = job.prepare_dataset(builder.finish_dataset())
    return dataset


class _DatasetBuilder:
    """Computes the features of requests once they are labelled, and halves its sample when that exceeds `max_rows`."""

    def __init__(self, task: EtaTask, max_rows: int) -> None:
        self._task = task
        self._max_rows = max_rows
        self._history = EntityHistory(task.label_ttl_ms)
        self._last_event_ms = 0
        # The requests that await a label, and the entity of each.
        self._pending: EtaRequests | None = None
        self._pending_entities: Array = np.empty(0, np.int64)
        # One key in this many is sampled. It is a power of two, so each sample is a subset of the previous one.
        self._sampling_interval = 1
        self._chunks: list[Dataset] = []
        self._request_count = 0
        self._label_count = 0

    def add_events(self, events: EtaEvents) -> None:
        self._request_count += len(events.requests)
        self._label_count += int(np.count_nonzero(events.labels["ended_at_ms"]))
        request_entities, label_entities = self._history.join_events(events)
        timestamps_ms = np.concatenate([events.requests.rows["ts"], events.labels["ts"]])
        self._last_event_ms = int(timestamps_ms.max(initial=self._last_event_ms))
        requests = concatenate_requests([self._pending, events.requests]) if self._pending else events.requests
        entities = np.concatenate([self._pending_entities, request_entities])
        label_indexes = find_label_indexes(entities, label_entities)
        is_sampled = self._find_sampled_rows(requests.keys)
        is_pending = label_indexes == NO_SLOT
        labelled_rows = np.flatnonzero(is_sampled & ~is_pending)
        # In label order, which decides between rows with equal request times.
        labelled_rows = labelled_rows[np.argsort(label_indexes[labelled_rows], kind="stable")]
        labels = events.labels[label_indexes[labelled_rows]]
        is_positive = labels["ended_at_ms"] > requests.rows["ts"][labelled_rows]
        labels = labels[is_positive]
        self._add_rows(requests.select_rows(labelled_rows[is_positive]), labels["ts"], labels["ended_at_ms"])
        is_kept = is_sampled & is_pending & ~self._expire_entities(requests, entities, is_pending)
        self._pending = requests.select_rows(is_kept)
        self._pending_entities = entities[is_kept]
        while sum(map(len, self._chunks)) > self._max_rows and self._sampling_interval < _MAX_SAMPLING_INTERVAL:
            self._sampling_interval *= 2
            self._chunks = [chunk.select_rows(self._find_sampled_rows(chunk.key.tolist())) for chunk in self._chunks]

    def finish_dataset(self) -> Dataset:
        if not self._chunks:
            raise CurbcastError(
                f"cannot train {self._task.spec.name}: 0 labelled rows "
                f"({self._request_count:,} prediction requests, {self._label_count:,} labels)"
            )
        self._add_open_rows()
        dataset = _concatenate_datasets(self._chunks)
        # Frees the chunks' memory before sorting makes another copy.
        self._chunks.clear()
        return dataset.select_rows(np.argsort(dataset.ts, kind="stable"))

    def _find_sampled_rows(self, keys: list[str]) -> Array:
        if self._sampling_interval == 1:
            return np.ones(len(keys), bool)
        hashes = np.fromiter(map(crc32, map(str.encode, keys)), np.int64, len(keys))
        is_sampled: Array = hashes % self._sampling_interval == 0
        return is_sampled

    def _add_open_rows(self) -> None:
        """Add the pending requests for which `impute_end_times` gives a label."""
        if not self._pending:
            return
        labels = self._history.collect_labels()
        is_cancelled = labels["ended_at_ms"] == NOT_ENDED
        closed_at_ms = np.where(is_cancelled, labels["ts"], labels["ended_at_ms"])
        started_at_ms = np.array(self._history.started_at_ms)
        end_times_ms = impute_end_times(started_at_ms, closed_at_ms, is_cancelled, self._last_event_ms)
        end_times_ms = end_times_ms[self._pending_entities]
        indexes = np.flatnonzero((end_times_ms != NOT_ENDED) & self._find_sampled_rows(self._pending.keys))
        label_ts = np.full(len(indexes), self._last_event_ms)
        self._add_rows(self._pending.select_rows(indexes), label_ts, end_times_ms[indexes], is_imputed=True)

    def _add_rows(self, requests: EtaRequests, label_ts: Array, ended_at_ms: Array, is_imputed: bool = False) -> None:
        """Add `requests`, each with its item of `label_ts` and of `ended_at_ms`."""
        for start in range(0, len(requests), _FEATURE_CHUNK_SIZE):
            end = start + _FEATURE_CHUNK_SIZE
            chunk = requests.slice_rows(start, end)
            request_times_ms = chunk.rows["ts"].copy()
            self._chunks.append(
                Dataset(
                    features=self._task.build_features(chunk),
                    ts=request_times_ms,
                    label_ts=label_ts[start:end],
                    label_s=((ended_at_ms[start:end] - request_times_ms) / 1000).astype(np.float32),
                    key=np.array(chunk.keys, np.dtypes.StringDType()),
                    is_imputed=np.full(len(chunk), is_imputed),
                )
            )

    def _expire_entities(self, requests: EtaRequests, entities: Array, is_pending: Array) -> Array:
        """Stop waiting for the entities whose label can no longer arrive, and return the mask of their rows."""
        timestamps_ms = requests.rows["ts"]
        cutoff_ms = timestamps_ms.max(initial=0) - self._task.label_ttl_ms
        is_expired: Array = is_pending & ~np.isin(entities, entities[timestamps_ms >= cutoff_ms])
        for index in np.flatnonzero(is_expired).tolist():
            key = requests.keys[index]
            if self._history.entities_by_key.get(key) == entities[index]:
                if self._task.get_entity_status(key):
                    is_expired[index] = False
                else:
                    del self._history.entities_by_key[key]
        return is_expired


def _concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    return Dataset(
        features=concatenate_batches([dataset.features for dataset in datasets]),
        ts=np.concatenate([dataset.ts for dataset in datasets]),
        label_ts=np.concatenate([dataset.label_ts for dataset in datasets]),
        label_s=np.concatenate([dataset.label_s for dataset in datasets]),
        key=np.concatenate([dataset.key for dataset in datasets]),
        is_imputed=np.concatenate([dataset.is_imputed for dataset in datasets]),
    )
