"""A reference model of the online store, computed from all events at once."""

from collections import Counter, defaultdict
from operator import itemgetter
from unittest.mock import ANY

import h3

from tests.harness.reference_orders import describe_order, split_orders

H3_RESOLUTION = 7
SECOND = 1000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MAX_PING_LAG_MS = 10 * 365 * DAY
GPS_ROLLOVER_MS = 1024 * 7 * DAY
MAX_CLOCK_SKEW_MS = 30 * SECOND
MAX_FUTURE_MS = 10 * MINUTE
KEEP_ORDERS_MS = 48 * HOUR
MAX_DIFFERENCE_COUNT = 5

get_order_facts = itemgetter(
    "courier_id", "status", "assigned_at", "picked_up_at", "delivered_at", "deliver_by", "reuse_count"
)


def compute_expected_state(events):
    """Return the state for `events`, which are (topic, event) pairs, with hourly intervals in UTC."""
    watermark_ms = max(_get_watermark_ms(event) for _, event in events)
    backfilled_order_ids = find_backfilled_order_ids(events)
    pings = defaultdict(list)
    requests = defaultdict(list)
    for topic, event in events:
        if topic == "courier-pings":
            if (ts := _get_ping_time_ms(event)) and ts >= watermark_ms - MAX_PING_LAG_MS:
                pings[event["courier_id"]].append((ts, event["lat"], event["lng"]))
        elif topic == "ride-requests" and event.get("type", "requested") == "requested":
            requests[event["request_id"]].append(event)
    orders = {}
    open_orders = {courier_id: [] for courier_id in pings}
    for _, event in events:
        if event.get("type") == "assigned":
            open_orders.setdefault(event["courier_id"], [])
    for order_id, (*earlier_orders, order_events) in split_orders(events).items():
        order = describe_order(order_events) | {"reuse_count": len(earlier_orders)}
        orders[order_id] = get_order_facts(order)
        if order["is_open"] and order_id not in backfilled_order_ids:
            open_orders[order["courier_id"]].append((order_id, order["status"]))
    od_counts = Counter(_get_od_key(min(repeats, key=lambda event: event["ts"])) for repeats in requests.values())
    positions = {courier_id: max(courier_pings) for courier_id, courier_pings in pings.items()}
    return {
        "orders": ignore_backfilled_keys(orders, backfilled_order_ids),
        "open_orders": open_orders,
        "positions": positions,
        "od": dict(od_counts),
    }


def compute_state_after_erasure(events, courier_id):
    """Return the state after `events` and the erasure of `courier_id`, with the orders last assigned to them."""
    state = compute_expected_state(events)
    for order_id, (*_, order_events) in split_orders(events).items():
        assignments = [event for event in order_events if event["type"] == "assigned"]
        if assignments[-1]["courier_id"] == courier_id:
            del state["orders"][order_id]
    del state["open_orders"][courier_id]
    del state["positions"][courier_id]
    return state


def find_backfilled_order_ids(events):
    """Return the ids of the orders that are past their expiry on arrival. Only this uses the order of `events`."""
    order_ids = set()
    watermark_ms = 0
    for _, event in events:
        watermark_ms = max(watermark_ms, _get_watermark_ms(event))
        if event.get("type") == "assigned":
            expiry_ms = max(event.get(field, 0) for field in ("ts", "pickup_by", "deliver_by")) + KEEP_ORDERS_MS
            if expiry_ms < watermark_ms:
                order_ids.add(event["order_id"])
    return order_ids


def ignore_backfilled_keys(orders, backfilled_order_ids):
    """Return `orders` with a wildcard for each backfill: a rebuild may read it at its own time, and then expire it."""
    return orders | dict.fromkeys(backfilled_order_ids, ANY)


def count_rejected_pings(events):
    """Return the number of pings in `events` that become dead letters because of their clock."""
    return sum(topic == "courier-pings" and _get_ping_time_ms(event) is None for topic, event in events)


def _get_watermark_ms(event):
    return event.get("published_at", event["ts"])


def _get_ping_time_ms(ping):
    """Return the time of `ping`, corrected by its Kafka timestamp `published_at`, or None if it is rejected."""
    skew_ms = ping["ts"] - ping.get("published_at", ping["ts"])
    if skew_ms > MAX_FUTURE_MS or skew_ms == -GPS_ROLLOVER_MS:
        return None
    if skew_ms <= MAX_CLOCK_SKEW_MS:
        return ping["ts"]
    # The range of skews maps to one second, which keeps the order of a device's pings.
    return ping["published_at"] - MINUTE + skew_ms // (MAX_FUTURE_MS // SECOND)


def _get_od_key(request):
    """Return the interval start and the hash field in which `request` counts, whatever its outcome."""
    dest_zone = request.get("dest_zone") or h3.latlng_to_cell(request["dest_lat"], request["dest_lng"], H3_RESOLUTION)
    return request["ts"] // HOUR * HOUR, f"{request['origin_zone']}|{dest_zone}"


def build_actual_state(couriers, orders, od_counts, pinged_courier_ids):
    """Return the same structure from decoded online keys. Only `pinged_courier_ids` have a position to compare."""
    return {
        "orders": {order["order_id"]: get_order_facts(order) for order in orders},
        "open_orders": {
            courier["courier_id"]: [(order["order_id"], order["status"]) for order in courier["orders"]]
            for courier in couriers
        },
        "positions": {
            courier["courier_id"]: (courier["ts"], courier["lat"], courier["lng"])
            for courier in couriers
            if courier["courier_id"] in pinged_courier_ids
        },
        "od": od_counts,
    }


def diff_states(actual, expected):
    """Return the first few (section, key, actual value, expected value) that differ in each section."""
    differences = []
    for section, expected_values in expected.items():
        actual_values = actual[section]
        differences += [
            (section, key, actual_values.get(key), expected_values.get(key))
            for key in actual_values.keys() | expected_values.keys()
            if actual_values.get(key) != expected_values.get(key)
        ][:MAX_DIFFERENCE_COUNT]
    return differences
