"""Pure functions that derive a courier's row from their orders. Each runs for every order event."""

from msgspec.structs import replace

from curbcast.features.fleet.rows import Courier, Order, TimedLocation
from curbcast.schemas.events import OrderEvent

_EMPTY_COURIER = Courier(0, 0, ())


def apply_courier_assignment(courier: Courier | None, event: OrderEvent, watermark_ms: int) -> Courier:
    """Return the row `courier` with the time of the assignment `event`, and the location that it reports."""
    courier = courier or _EMPTY_COURIER
    ts = event.ts
    return Courier(
        max(courier.updated_at_ms, ts, watermark_ms),
        max(courier.ts, ts),
        courier.open_order_ids,
        _select_later_stop(courier.last_stop, ts, event.courier_lat, event.courier_lng),
    )


def apply_courier_order(courier: Courier | None, order: Order, is_load: bool) -> Courier:
    """Return the row of the last holder of `order`, with its stops, and with the order itself if `is_load`."""
    courier = courier or _EMPTY_COURIER
    order_id = order.order_id
    open_order_ids = courier.open_order_ids
    if is_load != (order_id in open_order_ids):
        open_order_ids = tuple(sorted((*open_order_ids, order_id))) if is_load else _remove_id(open_order_ids, order_id)
    ts = courier.ts
    last_stop = courier.last_stop
    # `ts` is never before the last stop, so an earlier stop changes nothing.
    last_stop_ms = last_stop[0] if last_stop else 1
    holder_ids = (order.courier_id, None)
    if (stop_ms := order.arrived_at or 0) >= last_stop_ms:
        ts = max(ts, stop_ms)
        last_stop = _select_later_stop(last_stop, stop_ms, order.lat, order.lng)
    if (stop_ms := order.picked_up_at or 0) >= last_stop_ms and order.picked_up_by in holder_ids:
        ts = max(ts, stop_ms)
        last_stop = _select_later_stop(last_stop, stop_ms, order.lat, order.lng)
    if (stop_ms := order.delivered_at or 0) >= last_stop_ms and order.delivered_by in holder_ids:
        ts = max(ts, stop_ms)
        last_stop = _select_later_stop(last_stop, stop_ms, order.dropoff_lat, order.dropoff_lng)
    return Courier(max(courier.updated_at_ms, order.updated_at_ms), ts, open_order_ids, last_stop)


def remove_open_order(courier: Courier, order_id: str) -> Courier:
    """Return the row `courier` without `order_id`, which must be one of its open orders."""
    return replace(courier, open_order_ids=_remove_id(courier.open_order_ids, order_id))


def _remove_id(order_ids: tuple[str, ...], order_id: str) -> tuple[str, ...]:
    index = order_ids.index(order_id)
    return order_ids[:index] + order_ids[index + 1 :]


def _select_later_stop(
    last_stop: TimedLocation | None, ts: int, lat: float | None, lng: float | None
) -> TimedLocation | None:
    if lat is None or lng is None:
        return last_stop
    stop = (ts, lat, lng)
    return stop if last_stop is None or stop > last_stop else last_stop
