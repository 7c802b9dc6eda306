"""Which events an erasure covers by their offsets, and what remains of a covered event."""

from collections.abc import Iterable, Sequence
from itertools import compress, count
from typing import Any

from msgspec.structs import replace

from curbcast.schemas.events import ORDER_TYPES_KEPT_ON_ERASURE, OrderEvent
from curbcast.schemas.internal import ErasureRequest, RelayedPings


def format_topic_key(topic: str, topic_id: str) -> str:
    """Return the key of `topic` in `ErasureRequest.end_offsets`. With `topic_id`, a recreated topic has another."""
    return f"{topic}/{topic_id}"


def remove_courier_from_event(event: OrderEvent) -> OrderEvent | None:
    """Return what remains of `event` once its courier is erased: the event without the id, or None."""
    return replace(event, courier_id=None) if event.type in ORDER_TYPES_KEPT_ON_ERASURE else None


class ErasureFilter:
    """Removes a courier from the records that were in the log at their erasure, but are dated after it.

    Those come from a device whose clock is ahead. The engine and `export` remove the others by `ErasureRequest.ts`.
    """

    def __init__(self, erasures: Iterable[ErasureRequest] = ()) -> None:
        self._erasures_by_courier: dict[str, ErasureRequest] = {}
        # By topic key and partition.
        self._max_end_offsets: dict[tuple[str, int], int] = {}
        for erasure in erasures:
            self.add_erasure(erasure)

    def add_erasure(self, erasure: ErasureRequest) -> None:
        """Add `erasure`, which supersedes the courier's earlier one, as it does when the control topic is compacted."""
        self._erasures_by_courier[erasure.courier_id] = erasure
        for topic_key, end_offsets in erasure.end_offsets.items():
            for partition, end_offset in enumerate(end_offsets):
                if end_offset > self._max_end_offsets.get((topic_key, partition), 0):
                    self._max_end_offsets[topic_key, partition] = end_offset

    @property
    def is_empty(self) -> bool:
        return not self._erasures_by_courier

    def may_cover_offset(self, topic_key: str, partition: int, offset: int) -> bool:
        """Return False if `filter_event` changes no event at or after `offset` of `partition`."""
        return offset < self._max_end_offsets.get((topic_key, partition), 0)

    def find_erased_ids(self, courier_ids: Iterable[str]) -> list[int]:
        """Return the indexes of the `courier_ids` that have an erasure."""
        return list(compress(count(), map(self._erasures_by_courier.__contains__, courier_ids)))

    def may_cover_events(self, events: Sequence[Any]) -> bool:
        """Return False if `filter_event` would change none of `events`, which is not empty. It is cheap."""
        if isinstance(events[0], RelayedPings):
            return True
        return bool(self.find_erased_ids([getattr(event, "courier_id", "") for event in events]))

    def filter_event(
        self, event: Any, topic_key: str, partition: int, offset: int, leader_epoch: int = -1
    ) -> Any | None:
        """Return what remains of `event`, or None if nothing does. The parameters are those of `find_erasure`."""
        if isinstance(event, RelayedPings):
            pings = [
                ping for ping in event.pings if self.filter_event(ping, topic_key, partition, offset, leader_epoch)
            ]
            return replace(event, pings=pings)
        erasure = self.find_erasure(event, topic_key, partition, offset, leader_epoch)
        if erasure is None or event.ts <= erasure.ts:
            return event
        return remove_courier_from_event(event) if isinstance(event, OrderEvent) else None

    def find_erasure(
        self, event: Any, topic_key: str, partition: int, offset: int, leader_epoch: int = -1
    ) -> ErasureRequest | None:
        """Return the erasure of the courier in `event`, if it was made after `offset` of `partition` was written.

        `leader_epoch` is that record's, or -1 if it is unknown. A truncated log reuses offsets, but in a later epoch.
        """
        erasure = self._erasures_by_courier.get(getattr(event, "courier_id", None) or "")
        if erasure is None:
            return None
        leader_epochs = erasure.leader_epochs.get(topic_key, ())
        if partition < len(leader_epochs) and 0 <= leader_epochs[partition] < leader_epoch:
            return None
        end_offsets = erasure.end_offsets.get(topic_key, ())
        return erasure if partition < len(end_offsets) and offset < end_offsets[partition] else None
