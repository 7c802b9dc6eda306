"""Renders the online store keys of the owned couriers, in bulk: `courier:`, `loads` and `positions`."""

from itertools import chain
from math import nan
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from curbcast.features.fleet.state import MAX_PING_AGE_MS, FleetState
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.schemas.state import MIN_LISTED_RISK, CourierState, Load, OpenOrder

_LOADS_KEY = "loads"
_POSITIONS_KEY = "positions"
# A Redis geo set rejects latitudes nearer the poles.
_MAX_GEO_LAT = 85.05
# Bounds the time for which one checkpoint blocks Redis, after a restore of a large fleet.
_DEFERRED_COURIERS_PER_CHECKPOINT = 1000

_encoder = msgspec.json.Encoder()

type Slots = NDArray[np.intp]


class CourierKeyRenderer:
    """Most rewrites of a courier's key are for a ping, so the part that only order events change is cached by slot."""

    def __init__(self, fleet: FleetState) -> None:
        self._fleet = fleet
        positions = fleet.positions
        # The `orders` of each `CourierState`, as encoded JSON.
        no_orders = np.empty((), object)
        no_orders[()] = msgspec.Raw(b"[]")
        self._encoded_orders = positions.create_array(no_orders)
        # A ping after this time takes precedence over the courier's last stop.
        self._fresh_after_ms = positions.create_array(np.int64(0))
        # The point that the geo set has yet to receive, or NaN.
        self._unpublished_lats = positions.create_array(np.float64(nan))
        self._unpublished_lngs = positions.create_array(np.float64(nan))
        # True from a restore until the courier's keys are rewritten.
        self._is_deferred = positions.create_array(np.False_)
        self._has_deferred_couriers = False

    def defer_invalidated_couriers(self) -> None:
        """Spread the rewrite of the couriers that a restore has invalidated over the next checkpoints."""
        self._is_deferred.rows[self._list_invalidated_slots()] = True
        self._has_deferred_couriers = True
        self._fleet.couriers_with_changed_orders.clear()

    def collect_updates(self, updates: OnlineStoreUpdates, include_positions: bool) -> None:
        """Add the changed keys to `updates`. Call this before the positions' changes are taken.

        Changes to the geo set, which is costly to write, accumulate until a call with `include_positions`.
        """
        for courier_id in self._fleet.deleted_courier_ids:
            updates.deleted_keys.append(f"courier:{courier_id}")
            updates.deleted_geo_members[_POSITIONS_KEY].append(courier_id)
            updates.deleted_hash_fields[_LOADS_KEY].append(courier_id)
        slots = self._fleet.positions.list_dirty_slots()
        invalidated_slots = self._list_invalidated_slots()
        if self._has_deferred_couriers:
            invalidated_slots = self._add_deferred_slots(invalidated_slots, slots)
            updates.is_incomplete |= self._has_deferred_couriers
        for slot in invalidated_slots:
            self._render_open_orders(slot, updates)
        if invalidated_slots:
            slots = np.array(list({*slots.tolist(), *invalidated_slots}))
        if len(slots):
            self._render_couriers(slots, updates)
        if include_positions:
            self._render_geo_set(updates)

    def _list_invalidated_slots(self) -> list[int]:
        slots = map(self._fleet.positions.slots_by_key.get, self._fleet.couriers_with_changed_orders)
        return [slot for slot in slots if slot is not None]

    def _add_deferred_slots(self, invalidated_slots: list[int], dirty_slots: Slots) -> list[int]:
        """Return `invalidated_slots`, the deferred ones among `dirty_slots`, and a bounded number of the others."""
        is_deferred = self._is_deferred.rows
        next_slots = is_deferred.nonzero()[0][:_DEFERRED_COURIERS_PER_CHECKPOINT]
        slots = list({*invalidated_slots, *dirty_slots[is_deferred[dirty_slots]].tolist(), *next_slots.tolist()})
        is_deferred[slots] = False
        self._has_deferred_couriers = bool(is_deferred.any())
        return slots

    def _render_open_orders(self, slot: int, updates: OnlineStoreUpdates) -> None:
        """Write the field in `loads` of the courier in `slot`, and refresh what is cached for their key."""
        fleet = self._fleet
        courier_id = fleet.positions.keys[slot]
        open_orders: list[OpenOrder] = []
        lateness_s_by_order: dict[str, float] = {}
        pickup_risks: dict[str, float] = {}
        delivery_risks: dict[str, float] = {}
        for order in fleet.get_open_orders(courier_id):
            pickup_ms = order.picked_up_at
            predictions = fleet.order_predictions.get_hot_row(order.order_id) or fleet.order_predictions.get(
                order.order_id
            )
            if pickup_ms is None and predictions and predictions.latest:
                pickup_ms = predictions.latest.at
                if order.pickup_by and pickup_ms > order.pickup_by:
                    lateness_s_by_order[order.order_id] = (pickup_ms - order.pickup_by) / 1000
                if (risk := predictions.latest.late_probability or 0) >= MIN_LISTED_RISK:
                    pickup_risks[order.order_id] = risk
            delivery = predictions.delivery_latest if predictions and order.dropoff_lat is not None else None
            if delivery and (risk := delivery.late_probability or 0) >= MIN_LISTED_RISK:
                delivery_risks[order.order_id] = risk
            open_orders.append(OpenOrder(order.order_id, order.status, pickup_ms, delivery.at if delivery else None))
        if open_orders:
            load = Load(len(open_orders), lateness_s_by_order, pickup_risks, delivery_risks)
            updates.hash_fields[_LOADS_KEY][courier_id] = _encoder.encode(load)
        else:
            updates.deleted_hash_fields[_LOADS_KEY].append(courier_id)
        courier = fleet.couriers.get(courier_id)
        self._encoded_orders.rows[slot] = msgspec.Raw(_encoder.encode(open_orders))
        self._fresh_after_ms.rows[slot] = max(0, courier.ts - MAX_PING_AGE_MS) if courier else 0

    def _render_couriers(self, slots: Slots, updates: OnlineStoreUpdates) -> None:
        """Write the keys of the couriers in `slots`. No Python code runs for one whose last ping is fresh."""
        fleet = self._fleet
        rows = fleet.positions.rows
        courier_ids = list(map(fleet.positions.keys.__getitem__, slots.tolist()))
        times_ms = rows["ts"][slots]
        lats = rows["lat"][slots]
        lngs = rows["lng"][slots]
        for index in (times_ms <= self._fresh_after_ms.rows[slots]).nonzero()[0].tolist():
            courier = fleet.couriers.get(courier_ids[index])
            last_event_ms = courier.ts if courier else rows["updated_at_ms"].item(slots[index])
            location = fleet.get_last_location(courier_ids[index], last_event_ms)
            # NaN is encoded as null.
            times_ms[index], lats[index], lngs[index] = location or (last_event_ms, nan, nan)
        columns: list[list[Any]] = [
            times_ms.tolist(),
            lats.tolist(),
            lngs.tolist(),
            self._encoded_orders.rows[slots].tolist(),
        ]
        documents = _encoder.encode_lines(map(CourierState, courier_ids, *columns, strict=True)).splitlines()
        updates.strings.update(zip(map("courier:".__add__, courier_ids), documents, strict=True))
        self._unpublished_lats.rows[slots] = lats
        self._unpublished_lngs.rows[slots] = lngs

    def _render_geo_set(self, updates: OnlineStoreUpdates) -> None:
        lats = self._unpublished_lats.rows
        slots = (np.abs(lats) <= _MAX_GEO_LAT).nonzero()[0]
        if len(slots):
            courier_ids = map(self._fleet.positions.keys.__getitem__, slots.tolist())
            members = zip(self._unpublished_lngs.rows[slots].tolist(), lats[slots].tolist(), courier_ids, strict=True)
            updates.geo_members[_POSITIONS_KEY] += chain.from_iterable(members)
            lats[slots] = nan
