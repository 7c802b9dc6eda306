"""A reference model of the order lifecycle in docs/contract.md, computed from all of an order id's events at once."""

from collections import defaultdict

HOUR = 3_600_000


def split_orders(events):
    """Return, by order id, the event lists of the orders with that id, in event-time order and without resends."""
    events_by_id = defaultdict(list)
    for topic, event in events:
        if topic == "order-events" and event not in events_by_id[event["order_id"]]:
            events_by_id[event["order_id"]].append(event)
    orders_by_id = {}
    for order_id, id_events in sorted(events_by_id.items()):
        orders = [[]]
        for event in sorted(id_events, key=lambda event: (event["ts"], event["type"] != "assigned")):
            # In a part of a stream, an order's outcomes can lack their assignment.
            has_assignment = any(other["type"] == "assigned" for other in orders[-1])
            finished_at = None
            if event["type"] == "assigned":
                finished_at = describe_order(orders[-1] if has_assignment else [*orders[-1], event])["finished_at"]
            if finished_at and event["ts"] > finished_at + HOUR:
                orders.append([event])
            elif not (finished_at and has_assignment):
                orders[-1].append(event)
        if any(event["type"] == "assigned" for event in id_events):
            orders_by_id[order_id] = orders
    return orders_by_id


def describe_order(events):
    """Return the facts of one order, whose `events` are sorted and include an assignment."""
    assignments = [event for event in events if event["type"] == "assigned"]
    latest = assignments[-1]
    releases = [event for event in events if _releases_holder(event, assignments)]
    # An assignment after a release starts the order's work again.
    restart_ms = max((event["ts"] for event in releases if event["ts"] < latest["ts"]), default=0)

    def find_first_time(event_type, candidates=events):
        times = (event["ts"] for event in candidates if event["type"] == event_type and event["ts"] > restart_ms)
        return min(times, default=None)

    times = {
        "delivered": find_first_time("delivered"),
        "cancelled": find_first_time("cancelled", releases),
        "unassigned": find_first_time("unassigned", releases),
        "picked_up": find_first_time("picked_up"),
    }
    status = next((name for name, ts in times.items() if ts), "assigned")
    last_stage = "delivered" if "dropoff_lat" in latest else "picked_up"
    finished_at = None if status == "cancelled" else times[last_stage] or times["delivered"]
    return {
        "courier_id": None if status == "unassigned" else latest["courier_id"],
        "status": status,
        "assigned_at": latest["ts"],
        "picked_up_at": times["picked_up"],
        "delivered_at": times["delivered"],
        "deliver_by": latest.get("deliver_by"),
        "finished_at": finished_at,
        "is_open": status in ("assigned", "picked_up") and finished_at is None,
    }


def compute_prediction_ids(events, kind="promise"):
    """Return, by order id, the ids of the predictions of `kind` that each order gets once."""
    return {
        order_id: {f"{kind}:{order_id}", *(f"{kind}#{number}:{order_id}" for number in range(2, len(orders) + 1))}
        for order_id, orders in split_orders(events).items()
    }


def compute_delivery_promise_ids(events):
    """Return, by order id, the ids of the promises of the orders that have a drop-off point."""
    promise_ids = defaultdict(set)
    for order_id, orders in split_orders(events).items():
        for number, order_events in enumerate(orders, start=1):
            if any("dropoff_lat" in event for event in order_events):
                promise_ids[order_id].add(f"promise#{number}:{order_id}" if number > 1 else f"promise:{order_id}")
    return dict(promise_ids)


def _releases_holder(event, assignments):
    if event["type"] not in ("cancelled", "unassigned"):
        return False
    holder_ids = [other["courier_id"] for other in assignments if other["ts"] <= event["ts"]]
    if event.get("courier_id") in (None, *holder_ids[-1:]):
        return True
    return event["type"] == "cancelled" and event["courier_id"] not in holder_ids
