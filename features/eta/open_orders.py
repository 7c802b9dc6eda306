"""`OpenOrders`: the owned couriers' open orders as arrays, which follow the tables of `FleetState`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.assignment_context import AssignmentContext
from curbcast.features.eta.latest_etas import LatestEtas
from curbcast.features.eta.order_array import EMPTY_LOAD, NO_SLOT, OrderArray
from curbcast.features.eta.request_collector import RequestCollector, register_order
from curbcast.features.eta.snapshots import DELIVERY_TASK, PICKUP_TASK, hash_order_id
from curbcast.features.fleet.rows import DELIVERY_FIELDS, PICKUP_FIELDS, Order, OrderPredictions

_NO_ENTITY = -1


class OrderEntry(Struct, gc=False):
    """The Python objects that belong to one slot."""

    slot: int
    key: str
    key_hash: int
    # The version of the order that was last copied to the slot.
    order: Order
    # The courier in whose list the slot is. Empty if it is in none.
    holder_id: str = ""
    entity: int = _NO_ENTITY


class OpenOrders:
    """Nothing here is checkpointed. Call `synchronize` before reading the arrays.

    An order keeps its slot after it leaves its courier's list, until the results of its queued requests are stored.
    """

    def __init__(
        self, context: ProcessingContext, collector: RequestCollector, assignments: Mapping[str, AssignmentContext]
    ) -> None:
        """The orders' requests go to the queues of `collector`. `assignments` holds their contexts, by order id."""
        self._fleet = context.fleet
        self._queue = collector.pickup_queue
        self._delivery_queue = collector.delivery_queue
        self._predicts_deliveries = DELIVERY_TASK in context.task_names
        self._get_assignment = assignments.get
        self.orders = OrderArray()
        self.pickup_etas = LatestEtas(context, PICKUP_FIELDS)
        # An order can be open from before the delivery task was added.
        self.delivery_etas = LatestEtas(context, DELIVERY_FIELDS, updates_missing_etas=True)
        etas_by_task = {PICKUP_TASK: self.pickup_etas, DELIVERY_TASK: self.delivery_etas}
        self._enabled_etas = [etas for name, etas in etas_by_task.items() if name in context.task_names]
        # The couriers whose open orders or last stop may differ from the arrays.
        self.stale_courier_ids: set[str] = set()
        # By the courier's slot in `FleetState.positions`.
        self.loads = context.fleet.positions.create_array(EMPTY_LOAD, on_release=self.stale_courier_ids.add)
        self.entries_by_slot: dict[int, OrderEntry] = {}
        self._entries_by_key: dict[str, OrderEntry] = {}
        self._entries_by_courier: dict[str, list[OrderEntry]] = {}
        self._unlinked_entries: list[OrderEntry] = []
        self._free_slots: list[int] = []

    def synchronize(self) -> None:
        """Copy the changes of the stale couriers, and free the slots that are no longer needed."""
        while self.stale_courier_ids:
            self._copy_load(self.stale_courier_ids.pop())
        if self._unlinked_entries and not self._queue and not self._delivery_queue:
            self._free_unlinked_slots()

    def get_or_create_entry(self, order: Order) -> OrderEntry:
        """Return the entry for the key of `order`. A new one is in no courier's list."""
        entry = self._entries_by_key.get(order.key)
        if entry is None:
            entry = self._create_entry(order.key, order)
            self._unlinked_entries.append(entry)
        return entry

    def find_order(self, courier_id: str, order_id: str | None) -> tuple[int, int, int]:
        """Return the slot of `order_id` in the list of `courier_id`, or `NO_SLOT`.

        Also return the number of orders in that list that may get updates, with and without `order_id`.
        """
        slot = NO_SLOT
        tracked_count = 0
        other_tracked_count = 0
        for entry in self._entries_by_courier.get(courier_id, ()):
            is_tracked = self._predicts_deliveries or not entry.order.picked_up_at
            tracked_count += is_tracked
            if entry.order.order_id == order_id:
                slot = entry.slot
            else:
                other_tracked_count += is_tracked
        return slot, tracked_count, other_tracked_count

    def copy_context(self, order: Order) -> None:
        """Copy the stored context of `order` to its slot, if it has one."""
        if entry := self._entries_by_key.get(order.key):
            self._copy_context(entry)

    def write_back_etas(self) -> None:
        """Copy every changed ETA to `FleetState.order_predictions`."""
        for slot in np.flatnonzero(self.pickup_etas.is_dirty | self.delivery_etas.is_dirty).tolist():
            self._write_back(self.entries_by_slot[slot])

    def reload_etas(self, order: Order) -> None:
        """Copy the stored ETAs of `order` to its slot, if it has one. Call `write_back_etas` before changing them."""
        if entry := self._entries_by_key.get(order.key):
            self._load_etas(entry.slot, order)

    def remove_courier(self, courier_id: str) -> None:
        """Free the slots of `courier_id`, whose orders are about to be erased. No request may be queued."""
        self.synchronize()
        self.write_back_etas()
        for entry in self._entries_by_courier.pop(courier_id, ()):
            self._unlink_entry(entry)
        self._free_unlinked_slots()

    def _get_predictions(self, order: Order) -> OrderPredictions | None:
        """Return the stored predictions of `order`, unless they belong to another order with its id."""
        predictions = self._fleet.order_predictions.get(order.order_id)
        return predictions if predictions and predictions.reuse_count == order.reuse_count else None

    def _load_etas(self, slot: int, order: Order) -> None:
        predictions = self._get_predictions(order)
        for etas in self._enabled_etas:
            etas.load_slot(slot, predictions)

    def _write_back(self, entry: OrderEntry) -> None:
        predictions = self._get_predictions(entry.order)
        changes: dict[str, Any] = {}
        for etas in self._enabled_etas:
            if etas.dirty_flags[entry.slot]:
                etas.take_changes(entry.slot, predictions, changes)
        if predictions:
            self._fleet.order_predictions.update_row(entry.order.order_id, replace(predictions, **changes))
            self._fleet.couriers_with_changed_orders.add(predictions.courier_id)

    def _copy_load(self, courier_id: str) -> None:
        fleet = self._fleet
        courier_slot = fleet.positions.slots_by_key.get(courier_id)
        orders = [] if courier_slot is None else fleet.get_open_orders(courier_id)
        entries = []
        slots = []
        for order in orders:
            # The property would cost a call.
            key = order.key if order.reuse_count else order.order_id
            entry = self._entries_by_key.get(key) or self._create_entry(key, order)
            if entry.order is not order or entry.holder_id != courier_id:
                self._link_entry(entry, order)
            entries.append(entry)
            slots.append(entry.slot)
        for entry in self._entries_by_courier.pop(courier_id, ()):
            if entry.slot not in slots and entry.holder_id == courier_id:
                self._unlink_entry(entry)
        if entries:
            self._entries_by_courier[courier_id] = entries
        if courier_slot is not None:
            self.orders.write_load(self.loads.rows, courier_slot, slots, orders, fleet.couriers.get(courier_id))

    def _create_entry(self, key: str, order: Order) -> OrderEntry:
        slot = self._free_slots.pop() if self._free_slots else self._add_slot()
        entry = OrderEntry(slot, key, hash_order_id(key), order)
        self.entries_by_slot[slot] = entry
        self._entries_by_key[key] = entry
        self._copy_context(entry)
        self._load_etas(slot, order)
        return entry

    def _add_slot(self) -> int:
        slot = len(self.entries_by_slot)
        self.orders.reserve_slots(slot + 1)
        self.pickup_etas.reserve_slots(slot + 1)
        self.delivery_etas.reserve_slots(slot + 1)
        return slot

    def _copy_context(self, entry: OrderEntry) -> None:
        if assignment := self._get_assignment(entry.order.order_id):
            self.orders.write_context(entry.slot, assignment.get_context_features(), assignment.fallback_eta_ms)
        else:
            self.orders.write_context(entry.slot, b"")

    def _link_entry(self, entry: OrderEntry, order: Order) -> None:
        # An extension has copied fields of the earlier version, which queued requests still need.
        if entry.order.courier_id != order.courier_id or self._queue.entity_extensions:
            self._release_entity(entry)
        if entry.entity == _NO_ENTITY:
            entry.entity = register_order(self._queue, order)
        entry.order = order
        entry.holder_id = order.courier_id
        self.orders.write_order(entry.slot, order, entry.key_hash, entry.entity, entry.slot)
        self.pickup_etas.pending_flags[entry.slot] = not order.picked_up_at
        self.delivery_etas.pending_flags[entry.slot] = order.dropoff_lat is not None

    def _unlink_entry(self, entry: OrderEntry) -> None:
        entry.holder_id = ""
        self.pickup_etas.pending_flags[entry.slot] = False
        self.delivery_etas.pending_flags[entry.slot] = False
        self._unlinked_entries.append(entry)

    def _release_entity(self, entry: OrderEntry) -> None:
        if entry.entity != _NO_ENTITY:
            self._queue.release_entity(entry.entity)
            entry.entity = _NO_ENTITY

    def _free_unlinked_slots(self) -> None:
        for entry in self._unlinked_entries:
            # An entry may have been linked again, or be listed twice.
            if not entry.holder_id and entry.slot in self.entries_by_slot:
                del self.entries_by_slot[entry.slot]
                if self.pickup_etas.dirty_flags[entry.slot] or self.delivery_etas.dirty_flags[entry.slot]:
                    self._write_back(entry)
                self._release_entity(entry)
                del self._entries_by_key[entry.key]
                self._free_slots.append(entry.slot)
        self._unlinked_entries.clear()
