"""`EntityHistory`: when each order or trip of a history started, and its label."""

from array import array

import numpy as np

from curbcast.features.eta.requests import LABEL_DTYPE, EtaEvents
from curbcast.models.eta.feature_batch import Array
from curbcast.models.eta.label_join import NO_SLOT, join_labels


class EntityHistory:
    """Numbers the entities from 0, and keeps a few numbers for each.

    A request starts a new entity after its key's label. So does one of the first kind that is more than `label_ttl_ms`
    after the start of its key's entity, since the id has then been reused.
    """

    def __init__(self, label_ttl_ms: int) -> None:
        self._label_ttl_ms = label_ttl_ms
        # The entities that await a label. Remove a key to stop waiting for its label.
        self.entities_by_key: dict[str, int] = {}
        # By entity: the time of its first request.
        self.started_at_ms = array("q")
        self._labels = [np.empty(0, LABEL_DTYPE)]
        self._label_entities = [np.empty(0, np.int64)]

    def join_events(self, events: EtaEvents) -> tuple[Array, Array]:
        """Return the entity of each request and of each label in `events`: `NO_SLOT` for a label without requests."""
        rows = events.requests.rows
        timestamps_ms = rows["ts"].tolist()
        kinds = rows["kind"].tolist()

        def add_entity(key: str, request_index: int) -> int:
            self.entities_by_key[key] = len(self.started_at_ms)
            self.started_at_ms.append(timestamps_ms[request_index])
            return self.entities_by_key[key]

        def is_key_reused(entity: int, request_index: int) -> bool:
            age_ms: int = timestamps_ms[request_index] - self.started_at_ms[entity]
            return kinds[request_index] == 0 and age_ms > self._label_ttl_ms

        request_slots, label_slots = join_labels(events, self.entities_by_key, add_entity, is_key_reused)
        label_entities = np.array(label_slots, np.int64)
        if label_slots:
            is_matched = label_entities != NO_SLOT
            self._labels.append(events.labels[is_matched])
            self._label_entities.append(label_entities[is_matched])
        return np.array(request_slots, np.int64), label_entities

    def collect_labels(self) -> Array:
        """Return each entity's row of `LABEL_DTYPE`, which is zero if it has no label."""
        labels = np.zeros(len(self.started_at_ms), LABEL_DTYPE)
        labels[np.concatenate(self._label_entities)] = np.concatenate(self._labels)
        return labels
