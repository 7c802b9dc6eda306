"""Renders the `order:` keys of the online store, and through `CourierKeyRenderer` those of the owned couriers."""

from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.courier_keys import CourierKeyRenderer
from curbcast.features.fleet.order_history import get_revision
from curbcast.features.fleet.order_merge_rule import ORDER_MERGE_RULE, get_order_merge_rule
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.schemas.state import OrderState

_encode_json = msgspec.json.Encoder().encode


class FleetKeyRenderer:
    def __init__(self, context: ProcessingContext) -> None:
        self._fleet = context.fleet
        self.courier_renderer = CourierKeyRenderer(context.fleet)
        # Orders whose keys are rewritten although their rows are unchanged, and so can stay archived.
        self._order_ids_to_rewrite: set[str] = set()

    def collect_updates(self, updates: OnlineStoreUpdates, include_positions: bool) -> None:
        """Add the changed keys to `updates`. Call this before the tables' changes are taken.

        Changes to the geo set, which is costly to write, accumulate until a call with `include_positions`.
        """
        self.courier_renderer.collect_updates(updates, include_positions)
        self._collect_deletions(updates)
        self._fleet.clear_invalidated_keys()
        self._render_orders(updates)

    def iter_order_keys(self) -> Iterator[str]:
        """Yield the `order:` keys that earlier checkpoints wrote. The tables may change between two items.

        An archived key that two workers write is also scheduled for a rewrite: after an eviction it may
        have only one's part.
        """
        table = self._fleet.order_predictions
        yield from [f"order:{order_id}" for order_id, predictions in table.items() if predictions.published_status]
        for order_id, predictions in table.archive.iter_archived_rows():
            if predictions.is_superseded or not predictions.is_promised:
                self._order_ids_to_rewrite.add(order_id)
            yield f"order:{order_id}"

    def schedule_key_rewrite(self, key: str) -> bool:
        """Have `key` written again. Return False if it is not one of `iter_order_keys`."""
        key_type, _, order_id = key.partition(":")
        if key_type != "order" or order_id not in self._fleet.order_predictions:
            return False
        self._order_ids_to_rewrite.add(order_id)
        return True

    def _collect_deletions(self, updates: OnlineStoreUpdates) -> None:
        updates.deleted_keys += [f"order:{order_id}" for order_id in self._fleet.deleted_order_ids]
        # A worker that is further ahead may already have written a new order with the same id.
        for order_id, updated_at_ms in self._fleet.expired_order_keys.items():
            updates.expired_documents[ORDER_MERGE_RULE][f"order:{order_id}"] = updated_at_ms

    def _render_orders(self, updates: OnlineStoreUpdates) -> None:
        fleet = self._fleet
        order_ids = [*fleet.order_predictions.dirty_keys, *self._order_ids_to_rewrite]
        self._order_ids_to_rewrite.clear()
        for order_id in order_ids:
            predictions = fleet.order_predictions.get_hot_row(order_id) or fleet.order_predictions.get(order_id)
            order = fleet.orders.get_hot_row(order_id) or fleet.orders.get(order_id)
            if predictions is None or order is None or not order.courier_id:
                continue
            status = order.status
            is_superseded = order.courier_id != predictions.courier_id
            if predictions.published_status != status or predictions.is_superseded != is_superseded:
                predictions = replace(predictions, published_status=status, is_superseded=is_superseded)
                fleet.order_predictions.update_row(order_id, predictions)
            is_same_order = predictions.reuse_count == order.reuse_count
            is_held = status != "unassigned"
            is_owned = is_same_order and is_held and order.courier_id in fleet.positions.slots_by_key
            latest = predictions.latest if is_owned else None
            expects_delivery = is_held and order.dropoff_lat is not None
            delivery_latest = predictions.delivery_latest if is_owned and expects_delivery else None
            state = OrderState(
                order_id=order_id,
                courier_id=order.courier_id if is_held else None,
                status=status,
                assigned_at=order.assigned_at,
                lat=order.lat,
                lng=order.lng,
                pickup_by=order.pickup_by,
                promise=predictions.promise if is_same_order else None,
                latest=latest,
                deliver_by=order.deliver_by,
                arrived_at=order.arrived_at,
                picked_up_at=order.picked_up_at,
                delivered_at=order.delivered_at,
                reuse_count=order.reuse_count,
                last_event_at=order.last_event_ms,
                revision=get_revision(order, fleet.order_ttl_ms),
                delivery_promise=predictions.delivery_promise if is_same_order else None,
                delivery_latest=delivery_latest,
            )
            rule = get_order_merge_rule(is_held and latest is None, expects_delivery and delivery_latest is None)
            updates.documents[rule][f"order:{order_id}"] = _encode_json(state)
