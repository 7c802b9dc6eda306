"""The label join of the ETA tasks, for live evaluation, backtests and training."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from curbcast.features.eta.requests import EtaEvents, concatenate_events
from curbcast.schemas.kernels import Int64Array

NO_SLOT = -1

# Amortizes the work that an offline join does on all of its pending requests for each `EtaEvents`.
_MIN_MERGED_EVENTS = 20_000


def join_labels(
    events: EtaEvents,
    slots_by_key: dict[str, int],
    open_slot: Callable[[str, int], int],
    is_key_reused: Callable[[int, int], bool] | None = None,
) -> tuple[list[int], list[int]]:
    """Return a slot for each request and for each label in `events`. A label matches the requests with its slot.

    `slots_by_key` holds the keys that await a label, and a label removes its key. For a request whose key is absent,
    `open_slot(key, request index)` adds the key and returns its slot, or else returns `NO_SLOT`, as does a label whose
    key is absent. `open_slot` also replaces a slot for which `is_key_reused(slot, request index)` is true.
    """
    keys = events.requests.keys
    get_slot = slots_by_key.get
    request_slots: list[int] = []
    label_slots: list[int] = []

    def join_requests(end: int) -> None:
        for index in range(len(request_slots), end):
            slot = get_slot(keys[index])
            if slot is None or (is_key_reused and is_key_reused(slot, index)):
                slot = open_slot(keys[index], index)
            request_slots.append(slot)

    if events.label_keys:
        for key, request_count in zip(events.label_keys, events.labels["request_count"].tolist(), strict=True):
            join_requests(request_count)
            label_slots.append(slots_by_key.pop(key, NO_SLOT))
    join_requests(len(keys))
    return request_slots, label_slots


class OfflineLabelJoin:
    """Numbers the entities (orders or trips) of a history from 0. A request after its key's label starts a new one."""

    def __init__(self) -> None:
        self.entity_count = 0
        # The entities that await a label, oldest first. Remove a key to stop waiting for its label.
        self.entities_by_key: dict[str, int] = {}

    def join_events(self, events: EtaEvents) -> tuple[Int64Array, Int64Array]:
        """Return the entity of each request and of each label in `events`: `NO_SLOT` for a label without requests."""
        request_entities, label_entities = join_labels(events, self.entities_by_key, self._add_entity)
        return np.array(request_entities, np.int64), np.array(label_entities, np.int64)

    def _add_entity(self, key: str, _request_index: int) -> int:
        self.entities_by_key[key] = self.entity_count
        self.entity_count += 1
        return self.entity_count - 1


def find_label_indexes(request_entities: Int64Array, label_entities: Int64Array) -> Int64Array:
    """Return, for each of `request_entities`, its index in `label_entities`, or `NO_SLOT` if it is not there."""
    if not len(label_entities):
        return np.full(len(request_entities), NO_SLOT)
    sort_indexes = np.argsort(label_entities)
    indexes = sort_indexes.take(label_entities.searchsorted(request_entities, sorter=sort_indexes), mode="clip")
    return np.where(label_entities[indexes] == request_entities, indexes, NO_SLOT)


def merge_small_batches(batches: Iterable[EtaEvents]) -> Iterator[EtaEvents]:
    """Yield the events of `batches` in fewer and larger batches."""
    parts: list[EtaEvents] = []
    event_count = 0
    for events in batches:
        parts.append(events)
        event_count += len(events.requests) + len(events.labels)
        if event_count >= _MIN_MERGED_EVENTS:
            yield concatenate_events(parts) if len(parts) > 1 else events
            parts = []
            event_count = 0
    if parts:
        yield concatenate_events(parts)
