"""`CourierRoutes`: what the ping kernel must know about each interned courier id, cached by the id's index."""

from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from curbcast.features.context import ProcessingContext
from curbcast.schemas.kernels import ArrayType

# The values of a route's `slot` that are not the slot of a position.
UNRESOLVED = -1
OTHER_WORKER = -2
NO_POSITION = -3
AWAITS_POSITION = -4

# Pings up to `erased_at_ms` are ignored.
_ROUTE_DTYPE = np.dtype([("erased_at_ms", "<i8"), ("slot", "<i4"), ("shard", "<i4")])
_UNRESOLVED_ROUTE = np.array((0, UNRESOLVED, 0), _ROUTE_DTYPE)

type RouteRows = Annotated[NDArray[np.void], ArrayType(_ROUTE_DTYPE)]


class CourierRoutes:
    """`rows` is indexed like `courier_ids`. A route is resolved when a ping first needs it."""

    def __init__(self, context: ProcessingContext, courier_ids: list[str]) -> None:
        self.courier_ids = courier_ids
        self.rows = np.full(len(courier_ids), _UNRESOLVED_ROUTE)
        self._context = context
        self._fleet = context.fleet
        self._removal_count = self._fleet.positions.removal_count
        self._erasure_count = self._fleet.erasure_count

    def refresh_rows(self) -> None:
        """Add routes for new ids, and reset those that an erasure or the removal of a position may have outdated."""
        if self._erasure_count != self._fleet.erasure_count:
            self._erasure_count = self._fleet.erasure_count
            self.rows[:] = _UNRESOLVED_ROUTE
        if self._removal_count != self._fleet.positions.removal_count:
            self._removal_count = self._fleet.positions.removal_count
            slots = self.rows["slot"]
            slots[slots >= 0] = UNRESOLVED
        if len(self.courier_ids) > len(self.rows):
            self.rows = np.concatenate((self.rows, np.full(len(self.courier_ids), _UNRESOLVED_ROUTE)))

    def resolve_routes(self, courier_indexes: NDArray[np.int64]) -> None:
        """Resolve the routes of `courier_indexes` that are `UNRESOLVED`."""
        unresolved_indexes = list(set(courier_indexes[self.rows["slot"][courier_indexes] == UNRESOLVED].tolist()))
        self.rows[unresolved_indexes] = [self._build_route(self.courier_ids[index]) for index in unresolved_indexes]

    def create_positions(self, courier_indexes: NDArray[np.int64]) -> None:
        """Route the owned couriers at `courier_indexes` to their positions, and create those that do not exist."""
        positions = self._fleet.positions
        watermark_ms = self._context.watermark_ms
        slots = []
        for index, shard in zip(courier_indexes.tolist(), self.rows["shard"][courier_indexes].tolist(), strict=True):
            courier_id = self.courier_ids[index]
            slot = positions.slots_by_key.get(courier_id)
            slots.append(positions.add_row(courier_id, watermark_ms, shard) if slot is None else slot)
        self.rows["slot"][courier_indexes] = slots

    def _build_route(self, courier_id: str) -> tuple[int, int, int]:
        fleet = self._fleet
        ownership = self._context.ownership
        erased_at_ms = fleet.erased_couriers.get(courier_id, 0)
        if (slot := fleet.positions.slots_by_key.get(courier_id)) is not None:
            return erased_at_ms, slot, fleet.positions.get_shard(slot)
        shard = ownership.get_shard(courier_id)
        return erased_at_ms, NO_POSITION if shard in ownership.shards else OTHER_WORKER, shard
