"""`FleetState`: the tables of couriers, positions and orders, and the writes that keep them consistent."""

from collections import Counter
from collections.abc import Callable, Collection
from math import nan

from msgspec.structs import replace

from curbcast.features.fleet.courier_changes import apply_courier_assignment, apply_courier_order, remove_open_order
from curbcast.features.fleet.expired_orders import ExpiredOrderIndex
from curbcast.features.fleet.order_changes import OrderChange, extract_order, list_order_uses
from curbcast.features.fleet.order_history import get_courier_ids, remove_former_courier
from curbcast.features.fleet.order_lifecycle import get_retention_start_ms
from curbcast.features.fleet.positions import PositionTable
from curbcast.features.fleet.rows import Courier, EtaFieldNames, Order, OrderPredictions, TimedLocation
from curbcast.features.state.deduplication import ExpiredIdFilter
from curbcast.features.state.ownership import ShardOwnership
from curbcast.features.state.registry import StateRegistry
from curbcast.schemas.events import RESEND_WINDOW_MS, OrderEvent
from curbcast.schemas.settings import HOUR, MINUTE, Settings, parse_duration_ms
from curbcast.schemas.state import Eta

_MAX_WATERMARK_LAG_MS = HOUR
MAX_PING_AGE_MS = 15 * MINUTE


class FleetState:
    """`couriers` and `orders` are broadcast state. `positions` and `order_predictions` are keyed by courier."""

    def __init__(
        self,
        settings: Settings,
        ownership: ShardOwnership,
        tables: StateRegistry,
        diagnostic_counts: Counter[str],
        get_watermark_ms: Callable[[], int],
    ) -> None:
        self._ownership = ownership
        self._diagnostic_counts = diagnostic_counts
        self._get_watermark_ms = get_watermark_ms
        # The time of each courier's erasure. Their events up to that time are ignored.
        self.erased_couriers: dict[str, int] = {}
        self.erasure_count = 0
        # Online store keys to rewrite or delete, besides those of changed positions and order predictions.
        self.couriers_with_changed_orders: set[str] = set()
        self.deleted_courier_ids: set[str] = set()
        self.deleted_order_ids: set[str] = set()
        # For each order whose predictions expired, their update time.
        self.expired_order_keys: dict[str, int] = {}
        # Each receives the id of an owned courier whose open orders or last stop may have changed.
        self.load_change_callbacks: list[Callable[[str], None]] = [self.couriers_with_changed_orders.add]

        courier_ttl_ms = parse_duration_ms(settings.keep_couriers)
        self.order_ttl_ms = parse_duration_ms(settings.keep_orders)
        self.couriers = tables.create_table(
            "couriers",
            Courier,
            ttl_ms=courier_ttl_ms,
            on_expiry=lambda courier_id, _: self._invalidate_load(courier_id),
        )
        self.positions = tables.register_table(
            PositionTable(courier_ttl_ms, on_expiry=lambda courier_id, _: self.deleted_courier_ids.add(courier_id))
        )
        self.order_predictions = tables.create_tiered_table(
            "quotes",
            OrderPredictions,
            lambda predictions: (predictions.courier_id,),
            _are_predictions_finished,
            keyed=True,
            ttl_ms=self.order_ttl_ms,
            on_expiry=lambda order_id, row: self.expired_order_keys.update({order_id: row.updated_at_ms}),
            get_priority=lambda predictions: (predictions.reuse_count, predictions.assigned_at, predictions.courier_id),
        )
        self.expired_order_ids = ExpiredIdFilter(
            tables,
            diagnostic_counts,
            name="orders",
            row_ttl_ms=self.order_ttl_ms,
            hash_ttl_ms=parse_duration_ms(settings.keep_demand),
        )
        self.expired_orders = ExpiredOrderIndex(tables, "expired-orders", parse_duration_ms(settings.keep_demand))
        # The unfinished orders that an erasure removed. Their promise ids have been published.
        self.erased_orders = ExpiredOrderIndex(tables, "erased-orders", parse_duration_ms(settings.keep_demand))
        self.orders = tables.create_tiered_table(
            "orders",
            Order,
            get_courier_ids,
            _is_order_finished,
            ttl_ms=self.order_ttl_ms,
            on_expiry=self._on_order_expiry,
        )

    def get_open_orders(self, courier_id: str) -> list[Order]:
        """Return the unfinished orders of `courier_id`, sorted by id."""
        courier = self.couriers.get(courier_id)
        return self.orders.get_rows(courier.open_order_ids) if courier else []

    def get_last_location(self, courier_id: str, now_ms: int) -> TimedLocation | None:
        """Return the last ping of `courier_id`, or a later stop if that ping is `MAX_PING_AGE_MS` old at `now_ms`."""
        position = self.positions.get(courier_id)
        courier = self.couriers.get(courier_id)
        last_stop = courier.last_stop if courier else None
        if position is None or is_stop_preferred(last_stop[0] if last_stop else nan, position.ts, now_ms):
            return last_stop
        return position.ts, position.lat, position.lng

    def get_or_create_position(self, courier_id: str) -> int | None:
        """Return the slot of the position of `courier_id`, or None if another worker owns the courier."""
        slot = self.positions.slots_by_key.get(courier_id)
        if slot is None and (shard := self._ownership.get_shard(courier_id)) in self._ownership.shards:
            return self.positions.add_row(courier_id, self._get_watermark_ms(), shard)
        return slot

    def record_erasure(self, courier_id: str, ts: int) -> None:
        """Have the events of `courier_id` up to `ts` ignored."""
        self.erased_couriers[courier_id] = max(ts, self.erased_couriers.get(courier_id, 0))
        self.erasure_count += 1

    def is_erased(self, courier_id: str, ts: int) -> bool:
        """Return whether an erasure covers the event of `courier_id` at `ts`."""
        return ts <= self.erased_couriers.get(courier_id, 0)

    def is_recreated_after_erasure(self, order: Order) -> bool:
        """Return whether an erasure removed an earlier row of `order`, whose promise had the same id."""
        erased_orders = self.erased_orders.find_orders(order.order_id)
        return bool(erased_orders) and any(erased.reuse_count == order.reuse_count for erased in erased_orders)

    def is_current_load(self, order: Order, ts: int = 0) -> bool:
        """Return whether `order` is open, and not a backfill that would have expired by the watermark or by `ts`."""
        if not order.is_open:
            return False
        cutoff_ms = max(self._get_watermark_ms(), ts) - self.order_ttl_ms
        return order.assigned_at >= cutoff_ms or get_retention_start_ms(order, order.last_event_ms) >= cutoff_ms

    def record_assignment(self, event: OrderEvent) -> None:
        """Record that the courier of the duplicate or superseded assignment `event` exists, and where they were."""
        assert event.courier_id is not None
        courier = apply_courier_assignment(self.couriers.get(event.courier_id), event, self._get_watermark_ms())
        self.couriers.update_row(event.courier_id, courier)
        self._invalidate_courier(event.courier_id, courier.updated_at_ms)

    def store_order(self, change: OrderChange, previous_courier_id: str, assignment: OrderEvent | None) -> None:
        """Write the order of `change`, and the rows of its courier and of `previous_courier_id`, who held it until now.

        `assignment` is the event that caused `change`, if it is an assignment to the order's courier.
        """
        order = change.order
        order_id = order.order_id
        courier_id = order.courier_id
        if change.has_same_couriers:
            self.orders.update_row(order_id, order)
        else:
            self.orders.put_row(order_id, order)
            if previous_courier_id and previous_courier_id != courier_id:
                self._release_order(previous_courier_id, order_id)
        if not courier_id:
            return
        courier = self.couriers.get(courier_id)
        if assignment:
            courier = apply_courier_assignment(courier, assignment, self._get_watermark_ms())
        courier = apply_courier_order(courier, order, self.is_current_load(order))
        if courier.ts > self._get_watermark_ms() + _MAX_WATERMARK_LAG_MS:
            # At a first start, and while history is being published, the watermark cannot tell a backfill yet.
            orders = self.orders.get_rows(courier.open_order_ids)
            order_ids = tuple(other.order_id for other in orders if self.is_current_load(other, courier.ts))
            courier = replace(courier, open_order_ids=order_ids)
        self.couriers.update_row(courier_id, courier)
        self._invalidate_courier(courier_id, courier.updated_at_ms if assignment else order.updated_at_ms)
        self._invalidate_predictions(order)

    def record_expired_order(self, order: Order) -> None:
        """Remember `order`, which has no events of other orders, to recognize its repeats and a reuse of its id."""
        if not order.courier_id:
            return
        watermark_ms = self._get_watermark_ms()
        self.expired_orders.add_order(order.order_id, order.reuse_count, order.last_event_ms, watermark_ms)
        # Any hour between the first and the latest assignment can hold one that the history omits.
        range_start_ms = max(order.first_assigned_at, order.assigned_at - self.order_ttl_ms)
        hours = {order.first_assigned_at // HOUR, *range(range_start_ms // HOUR, order.assigned_at // HOUR + 1)}
        hours.update(entry.ts // HOUR for entry in order.history or () if entry.type == "assigned")
        for hour in sorted(hours):
            self.expired_order_ids.add_expired_id(order.order_id, hour * HOUR, watermark_ms)
        self._diagnostic_counts["orders that never finished"] += order.is_open or order.status == "unassigned"

    def invalidate_order(self, order: Order) -> None:
        """Have the online store keys of `order` and of its courier rewritten, and keep their rows from expiring."""
        if order.courier_id:
            self._invalidate_courier(order.courier_id, order.updated_at_ms)
        self._invalidate_predictions(order)

    def replace_eta(self, order_id: str, fields: EtaFieldNames, ts: int, eta: Eta | None, is_promise: bool) -> None:
        """Keep `eta` instead of the ETA in `fields` that `order_id` got at `ts`. None removes only a promise."""
        predictions = self.order_predictions.get(order_id)
        if predictions is None:
            return
        promise = getattr(predictions, fields.promise)
        latest = getattr(predictions, fields.latest)
        changes: dict[str, Eta | None] = {}
        if is_promise and promise and promise.ts == ts:
            changes[fields.promise] = eta
            if eta and latest == promise:
                changes[fields.latest] = eta
        elif eta and not is_promise and latest and latest.ts == ts:
            changes[fields.latest] = eta
        self.order_predictions.put_row(order_id, replace(predictions, **changes))

    def finish_restore(self) -> None:
        """Have the online store keys rewritten, since the restored broadcast state can be ahead of them."""
        self.orders.finish_load()
        self.order_predictions.finish_load()
        for courier_id, courier in self.couriers.items():
            self._invalidate_courier(courier_id, courier.updated_at_ms)
        for courier_id in self.positions.slots_by_key:
            self._invalidate_courier(courier_id, updated_at_ms=0)
        # The keys of archived rows are checked later, through `FleetKeyRenderer.iter_order_keys`.
        for order_id, predictions in self.order_predictions.items():
            order = self.orders.get(order_id)
            # Two workers write the key of a reassigned order. If it was evicted, it may have only one's part.
            is_shared = order and not (predictions.is_promised and order.courier_id in self.positions)
            if is_shared or (order and order.status != predictions.published_status):
                self.order_predictions.put_row(order_id, predictions)

    def unarchive_couriers(self, courier_ids: Collection[str]) -> None:
        """Move the orders of `courier_ids` to the hot tier, so that erasing them all rewrites each page once."""
        self.orders.unarchive_rows(courier_ids)
        self.order_predictions.unarchive_rows(courier_ids)

    def erase_courier(self, courier_id: str) -> None:
        """Remove `courier_id` and their orders, and their id from the orders that other couriers now hold."""
        self.couriers.remove_row(courier_id)
        if self.positions.remove_row(courier_id) is not None:
            self.deleted_courier_ids.add(courier_id)
        for order in self.orders.get_rows(self.orders.find_keys(courier_id)):
            if order.courier_id == courier_id:
                self._erase_order(order)
            else:
                self.orders.put_row(order.order_id, remove_former_courier(order, courier_id))
        for order_id in self.order_predictions.find_keys(courier_id):
            predictions = self.order_predictions[order_id]
            if order_id in self.orders:
                # The order was reassigned, so its online store key stays.
                self.order_predictions.put_row(order_id, replace(predictions, courier_id=""))
            else:
                self.order_predictions.remove_row(order_id)
                self.deleted_order_ids.add(order_id)

    def clear_invalidated_keys(self) -> None:
        """Forget which online store keys were to be rewritten or deleted."""
        self.couriers_with_changed_orders.clear()
        self.deleted_courier_ids.clear()
        self.deleted_order_ids.clear()
        self.expired_order_keys.clear()

    def _erase_order(self, order: Order) -> None:
        order_id = order.order_id
        self.orders.remove_row(order_id)
        # The worker of a former courier also writes the key, with the id of the current one.
        if self.order_predictions.remove_row(order_id):
            self.deleted_order_ids.add(order_id)
        # A later order with this id must not repeat the promise id of one that has ended.
        if order.status in ("picked_up", "delivered") and not order.is_open:
            self.expired_orders.add_order(order_id, order.reuse_count, order.last_event_ms, self._get_watermark_ms())
            return
        self.erased_orders.add_order(order_id, order.reuse_count, order.updated_at_ms, self._get_watermark_ms())
        if order.reuse_count:
            ended_before_ms = order.first_assigned_at - RESEND_WINDOW_MS
            self.expired_orders.add_order(order_id, order.reuse_count - 1, ended_before_ms, self._get_watermark_ms())

    def _invalidate_courier(self, courier_id: str, updated_at_ms: int) -> None:
        """For an owned courier, have the key rewritten and whatever was derived from their open orders refreshed."""
        if (slot := self.get_or_create_position(courier_id)) is not None:
            self.positions.postpone_expiry(slot, updated_at_ms)
            for callback in self.load_change_callbacks:
                callback(courier_id)

    def _invalidate_load(self, courier_id: str) -> None:
        """Like `_invalidate_courier`, but neither create a position nor postpone its expiry."""
        if courier_id in self.positions:
            self._invalidate_courier(courier_id, updated_at_ms=0)

    def _invalidate_predictions(self, order: Order) -> None:
        table = self.order_predictions
        if predictions := table.get_hot_row(order.order_id) or table.get(order.order_id):
            if order.updated_at_ms > predictions.updated_at_ms:
                predictions = replace(predictions, updated_at_ms=order.updated_at_ms)
            table.update_row(order.order_id, predictions)

    def _release_order(self, courier_id: str, order_id: str) -> None:
        courier = self.couriers.get(courier_id)
        if courier is None or order_id not in courier.open_order_ids:
            return
        self.couriers.put_row(courier_id, remove_open_order(courier, order_id))
        self._invalidate_load(courier_id)

    def _on_order_expiry(self, order_id: str, order: Order) -> None:
        if order.history is None:
            self.record_expired_order(order)
        else:
            for use in list_order_uses(order, self.order_ttl_ms):
                self.record_expired_order(extract_order(use, order.history))
        self._release_order(order.courier_id, order_id)


def is_stop_preferred(stop_ms: float, ping_ms: int, now_ms: int) -> bool:
    """Return whether, at `now_ms`, the last stop locates a courier in place of the last ping.

    `stop_ms` is the stop's time or NaN, and `ping_ms` is the ping's time or 0.
    """
    return ping_ms == 0 or (stop_ms > ping_ms and now_ms - ping_ms >= MAX_PING_AGE_MS)


def _is_order_finished(order: Order, idle_ms: int) -> bool:
    """After any status but `delivered`, a delivery or a new assignment often follows within the resend window."""
    return bool(order.delivered_at) or (not order.is_open and idle_ms > RESEND_WINDOW_MS)


def _are_predictions_finished(predictions: OrderPredictions, idle_ms: int) -> bool:
    """Like `_is_order_finished`, by the published status. A row stays hot while its ETAs are updated."""
    status = predictions.published_status
    if status == "picked_up" and predictions.delivery_latest:
        return False
    return status == "delivered" or (status not in (None, "assigned") and idle_ms > RESEND_WINDOW_MS)
