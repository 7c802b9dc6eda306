"""Data augmentation: altered copies of requests, for conditions that occur in serving but not in the history."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.random import Generator

from curbcast.features.eta.requests import EtaEvents, EtaRequests, concatenate_requests
from curbcast.features.eta.snapshots import ORDER_LAYOUT, POSITION_COLUMNS, PREVIOUS_FIX_COLUMNS, STOP_COLUMNS, UPDATE
from curbcast.models.eta.feature_batch import Array
from curbcast.models.eta.label_join import NO_SLOT, OfflineLabelJoin
from curbcast.schemas.settings import DAY, MINUTE

# A row keeps its request's shard, which training does not otherwise use, so this value marks the augmented rows.
AUGMENTED_ROW_SHARD = -1

# A gap between an order's events gets one synthetic update for each interval of this length, on average.
_SYNTHETIC_UPDATE_INTERVAL_MS = 4 * MINUTE
_MAX_SYNTHETIC_UPDATES_PER_GAP = 8
# Bounds the memory of orders that never end.
_MAX_GAP_MS = 2 * DAY
# The probability that a request gets a masked copy, and that the copy lacks a given group of columns.
_MASKED_COPY_PROBABILITY = 0.15
_GROUP_MASK_PROBABILITY = 0.4
# A model can come to rely entirely on the user's own ETA, so it needs many more rows without it.
_COPY_WITHOUT_CURRENT_ETA_PROBABILITY = 0.5
_MOTION_COLUMNS = ("stationary_since", *PREVIOUS_FIX_COLUMNS)

# Snapshot columns, in groups that are missing together.
type ColumnGroups = Sequence[Sequence[str]]


def add_synthetic_updates(batches: Iterable[EtaEvents], rng: Generator) -> Iterator[EtaEvents]:
    """Yield `batches`, with updates at random times in the gaps between an order's events, as pings would cause."""
    label_join = OfflineLabelJoin()
    # The last request of each order that earlier batches left without a label, and its entity.
    carried: list[EtaRequests] = []
    carried_entities: Array = np.empty(0, np.int64)
    for events in batches:
        request_entities, label_entities = label_join.join_events(events)
        request_ranks, label_ranks = events.compute_ranks()
        requests = concatenate_requests([*carried, events.requests])
        # These have an item for each of `requests`, and then one for each label.
        entities = np.concatenate([carried_entities, request_entities, label_entities])
        ranks = np.concatenate([np.full(len(carried_entities), -1), request_ranks, label_ranks])
        timestamps_ms = np.concatenate([requests.rows["ts"], events.labels["ts"]])
        sort_indexes = np.lexsort((ranks, entities))
        sort_indexes = sort_indexes[entities[sort_indexes] != NO_SLOT]
        is_gap = np.diff(entities[sort_indexes]) == 0
        # The request at the start of each gap, and the event at its end.
        starts = sort_indexes[:-1][is_gap]
        ends = sort_indexes[1:][is_gap]
        counts = _draw_update_counts(timestamps_ms[ends] - timestamps_ms[starts], rng)
        updates = requests.select_rows(starts.repeat(counts))
        _advance_requests(updates, timestamps_ms[ends].repeat(counts), rng)
        yield events.replace_requests(
            concatenate_requests([updates, events.requests]),
            np.concatenate([ranks[ends].repeat(counts), request_ranks]),
        )
        is_last = requests.rows["ts"] > timestamps_ms.max(initial=0) - _MAX_GAP_MS
        is_last[starts] = False
        carried = [requests.select_rows(is_last)]
        carried_entities = entities[: len(requests)][is_last]


def add_masked_requests(
    batches: Iterable[EtaEvents], optional_groups: ColumnGroups, rng: Generator
) -> Iterator[EtaEvents]:
    """Yield `batches`, with random copies of their requests that lack some of `optional_groups`, or pings."""
    for events in batches:
        requests = events.requests
        request_ranks, _ = events.compute_ranks()
        parts = [requests]
        ranks = [request_ranks]
        for probability, mask_columns in (
            (_MASKED_COPY_PROBABILITY, partial(_mask_random_columns, optional_groups)),
            (_COPY_WITHOUT_CURRENT_ETA_PROBABILITY, _mask_current_eta),
        ):
            is_copied = rng.random(len(requests)) < probability
            copies = requests.select_rows(is_copied)
            mask_columns(copies, rng)
            # The fallback's pickup time is the user's own ETA, where there is one.
            is_eta_masked = np.isnan(copies["current_eta_at"]) & ~np.isnan(requests["current_eta_at"][is_copied])
            copies["pickup_eta_at"][is_eta_masked] = np.nan
            copies.rows["shard"] = AUGMENTED_ROW_SHARD
            originals = requests.values[is_copied]
            is_changed = ((copies.values != originals) & ~(np.isnan(copies.values) & np.isnan(originals))).any(axis=1)
            parts.append(copies.select_rows(is_changed))
            ranks.append(request_ranks[is_copied][is_changed])
        yield events.replace_requests(concatenate_requests(parts), np.concatenate(ranks))


def _draw_update_counts(gaps_ms: Array, rng: Generator) -> Array:
    counts = (gaps_ms / _SYNTHETIC_UPDATE_INTERVAL_MS + rng.random(len(gaps_ms))).astype(int)
    return np.where(gaps_ms > _SYNTHETIC_UPDATE_INTERVAL_MS / 2, np.minimum(counts, _MAX_SYNTHETIC_UPDATES_PER_GAP), 0)


def _advance_requests(requests: EtaRequests, end_times_ms: Array, rng: Generator) -> None:
    """Turn `requests` into updates at random later times before `end_times_ms`, with nothing else changed."""
    rows = requests.rows
    rows["ts"] = rng.integers(rows["ts"] + MINUTE, end_times_ms)
    rows["kind"] = UPDATE
    rows["shard"] = AUGMENTED_ROW_SHARD
    requests["now"][:] = rows["ts"]


def _mask_current_eta(requests: EtaRequests, _rng: Generator) -> None:
    """Remove the user's own ETA from `requests`."""
    requests["current_eta_at"][:] = np.nan


def _mask_random_columns(optional_groups: ColumnGroups, requests: EtaRequests, rng: Generator) -> None:
    """Remove some of `optional_groups`, or the pings, from each of `requests`, which share no related rows."""

    def draw_mask(probability: float) -> Array:
        return rng.random(len(requests)) < probability

    lacks_pings = draw_mask(_GROUP_MASK_PROBABILITY)
    for names in optional_groups:
        _mask_columns(requests, names, draw_mask(_GROUP_MASK_PROBABILITY))
    # Nearly every courier has a last stop, so it is masked less often, and only together with the pings.
    _mask_columns(requests, STOP_COLUMNS, lacks_pings & draw_mask(_GROUP_MASK_PROBABILITY**2))
    for position_name, stop_name in zip(POSITION_COLUMNS, STOP_COLUMNS, strict=True):
        requests[position_name][lacks_pings] = requests[stop_name][lacks_pings]
    _mask_columns(requests, _MOTION_COLUMNS, lacks_pings)


def _mask_columns(requests: EtaRequests, names: Iterable[str], is_masked: Array) -> None:
    """Set the columns `names` to NaN in the rows `is_masked` of `requests`, and in their couriers' other orders."""
    is_related_row_masked = is_masked.repeat(requests.rows["related_count"])
    for name in names:
        requests[name][is_masked] = np.nan
        if name in ORDER_LAYOUT.index:
            requests.related[is_related_row_masked, ORDER_LAYOUT.index[name]] = np.nan
