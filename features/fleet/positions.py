"""`PositionTable`: the owned couriers' last accepted pings. Its slots index all other per-courier arrays."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Protocol, override

import numpy as np
from numpy.typing import NDArray

from curbcast.features.fleet.rows import CourierPosition
from curbcast.features.state.array_table import ArrayTable, RowLayout
from curbcast.schemas.kernels import ArrayType

# Far from every real coordinate, so that a courier's first ping gets the checks of a jump.
_UNKNOWN_COORDINATE = 999.0

POSITION_LAYOUT = RowLayout(
    stored_fields=(
        # 0 before the first ping.
        ("ts", "<i8", 0),
        ("lat", "<f8", _UNKNOWN_COORDINATE),
        ("lng", "<f8", _UNKNOWN_COORDINATE),
        # An implausible jump, which is accepted if the next ping confirms it. The time is 0 if there is none.
        ("unconfirmed_ms", "<i8", 0),
        ("unconfirmed_lat", "<f8", 0.0),
        ("unconfirmed_lng", "<f8", 0.0),
    ),
)
POSITION_DTYPE = POSITION_LAYOUT.dtype

type PositionRows = Annotated[NDArray[np.void], ArrayType(POSITION_DTYPE)]


class SlotListener(Protocol):
    """State that is indexed by the slots of a `PositionTable`."""

    def resize_rows(self, capacity: int) -> None:
        """Make room for `capacity` slots."""

    def release_slot(self, courier_id: str, slot: int) -> None:
        """Drop the state in `slot`, since the position of `courier_id` is about to be removed."""


class CourierArray:
    """A value for each slot of a `PositionTable`, which is not checkpointed. Adding a position may replace `rows`."""

    def __init__(self, default_row: NDArray[Any] | np.generic, on_release: Callable[[str], None] | None) -> None:
        self._default_row = default_row
        self._on_release = on_release
        self.rows: NDArray[Any] = np.full(0, default_row)

    def resize_rows(self, capacity: int) -> None:
        self.rows = np.concatenate((self.rows, np.full(capacity - len(self.rows), self._default_row)))

    def release_slot(self, courier_id: str, slot: int) -> None:
        if self._on_release:
            self._on_release(courier_id)
        self.rows[slot, ...] = self._default_row


class PositionTable(ArrayTable):
    """Has a row for each courier that this worker owns, even before the courier's first ping."""

    def __init__(self, ttl_ms: int, on_expiry: Callable[[str, int], None]) -> None:
        self._slot_listeners: list[SlotListener] = []
        self._load_callbacks: list[Callable[[list[str]], None]] = []
        # Slots that were cached before this changed may now belong to other couriers.
        self.removal_count = 0
        super().__init__("tracks", POSITION_LAYOUT, keyed=True, ttl_ms=ttl_ms, on_expiry=on_expiry)

    def __getitem__(self, courier_id: str) -> CourierPosition:
        updated_at_ms, shard, ts, lat, lng = self._position_fields.item(self.slots_by_key[courier_id])
        return CourierPosition(shard, updated_at_ms, ts, lat, lng)

    def get(self, courier_id: str) -> CourierPosition | None:
        """Return a copy of the position of `courier_id`, or None if there is no row."""
        return self[courier_id] if courier_id in self.slots_by_key else None

    def get_shard(self, slot: int) -> int:
        """Return the shard of the courier in `slot`."""
        shard: int = self._shards.item(slot)
        return shard

    def postpone_expiry(self, slot: int, updated_at_ms: int) -> None:
        """Raise the update time of the row in `slot` to `updated_at_ms`."""
        if updated_at_ms > self._updated_at_ms.item(slot):
            self._updated_at_ms[slot] = updated_at_ms
            self._is_dirty[slot] = True

    def create_array(
        self, default_row: NDArray[Any] | np.generic, on_release: Callable[[str], None] | None = None
    ) -> CourierArray:
        """Return an array in which each new courier's slot holds the scalar or 0-dimensional `default_row`.

        `on_release` is called with a courier's id before their position is removed.
        """
        array = CourierArray(default_row, on_release)
        self.subscribe_to_slots(array)
        return array

    def subscribe_to_slots(self, listener: SlotListener) -> None:
        """Keep the capacity of `listener` equal to this table's, and tell it of each removal."""
        listener.resize_rows(len(self.rows))
        self._slot_listeners.append(listener)

    def subscribe_to_loads(self, callback: Callable[[list[str]], None]) -> None:
        """Call `callback` with the ids of the couriers that each `load_rows` adds."""
        self._load_callbacks.append(callback)

    @override
    def remove_row(self, key: str) -> int | None:
        if (slot := self.slots_by_key.get(key)) is not None:
            self.removal_count += 1
            for listener in self._slot_listeners:
                listener.release_slot(key, slot)
        return super().remove_row(key)

    @override
    def load_rows(self, rows: Iterable[tuple[str, bytes]]) -> None:
        first_slot = len(self.keys)
        super().load_rows(rows)
        for callback in self._load_callbacks:
            callback(self.keys[first_slot:])

    @override
    def _set_rows(self, rows: NDArray[np.void]) -> None:
        super()._set_rows(rows)
        self._position_fields = rows[["updated_at_ms", "shard", "ts", "lat", "lng"]]
        for listener in self._slot_listeners:
            listener.resize_rows(len(rows))
