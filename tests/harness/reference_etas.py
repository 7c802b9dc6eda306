"""A reference model of the ETAs that the manual determines exactly: the fallback's rules, timers and backfills.

Each `find_` function takes (topic, event) pairs and published records, as dicts, and returns the violations.
"""

from collections import Counter, defaultdict

import h3

from tests.harness.reference_model import MINUTE, SECOND, find_backfilled_order_ids

DEMO_CITY_CENTER = (41.88, -87.7)
MAX_DISTANCE_KM = 100
# Before the fallback has seen a pickup, it adds this to the router's time.
INITIAL_STOP_S = 180
MIN_TIMER_ETA_S = 30
ETA_TOLERANCE_S = 0.1


def find_wrong_models(events, records):
    """Return the ids of the `records` whose `model` contradicts the training area of the demo models."""
    points_by_id = {}
    for _, event in events:
        if event.get("type") == "assigned":
            points_by_id[event["order_id"]] = [(event["lat"], event["lng"])]
        elif "dest_lat" in event:
            points_by_id[event["request_id"]] = [
                (event[f"{end}_lat"], event[f"{end}_lng"]) for end in ("origin", "dest")
            ]

    def is_distant(record):
        points = points_by_id[record.get("order_id") or record["request_id"]]
        return any(h3.great_circle_distance(point, DEMO_CITY_CENTER) > MAX_DISTANCE_KM for point in points)

    return [record["id"] for record in records if (record["model"] == "fallback") != is_distant(record)]


def find_wrong_promises(events, etas):
    """Return (order id, field, actual, expected) for the promises of orders that are their courier's only load."""
    has_pickups = any(event.get("type") == "picked_up" for _, event in events)
    promises = {eta["order_id"]: eta for eta in reversed(etas) if eta["kind"] == "promise"}
    differences = []
    for order_id, assignment in _find_isolated_assignments(events).items():
        promise = promises.get(order_id, {})
        expected = {"open_orders": 0}
        if promise.get("model") == "fallback":
            if "current_eta_s" in assignment:
                expected["eta_s"] = assignment["current_eta_s"]
            elif "route_eta_s" in assignment and not has_pickups:
                expected["eta_s"] = INITIAL_STOP_S + assignment["route_eta_s"]
        differences += [
            (order_id, field, promise.get(field), value)
            for field, value in expected.items()
            if field not in promise or abs(promise[field] - value) > ETA_TOLERANCE_S
        ]
    return differences


def find_wrong_timer_updates(events, etas, orders, watermark_ms, refresh_ms):
    """Return the violations of the timer rules that hold whenever an assignment arrives, and across failures.

    `orders` are the values of the `order:` keys, once the watermark has reached `watermark_ms`.
    """
    latest_etas = {order["order_id"]: order["latest"] for order in orders}
    updates_by_order = defaultdict(list)
    for eta in etas:
        if eta["kind"] == "update":
            updates_by_order[eta["order_id"]].append(eta)
    violations = []
    for order_id, assignment in _find_silent_assignments(events).items():
        latest = latest_etas.get(order_id)
        if not latest or latest["ts"] + latest["eta_s"] * SECOND < watermark_ms - refresh_ms:
            violations.append((order_id, "the stored ETA is in the past", latest))
        if not updates_by_order[order_id]:
            violations.append((order_id, "no update is published", None))
        for eta in updates_by_order[order_id]:
            expected_s = _compute_timer_eta_s(assignment, eta["ts"])
            if ":timer:" not in eta["id"] or abs(eta["eta_s"] - expected_s) > ETA_TOLERANCE_S:
                violations.append((order_id, f"expected a timer update of {expected_s} s", eta))
    return violations


def compute_timer_updates(events, watermark_ms):
    """Return the `eta_s` of each update of a silent courier by its id, for punctual events and a `refresh` of 60 s."""
    updates = {}
    for order_id, assignment in _find_silent_assignments(events).items():
        pickup_ms = assignment["ts"] + assignment["current_eta_s"] * SECOND
        while (due_ms := int(pickup_ms // MINUTE + 1) * MINUTE) <= watermark_ms:
            eta_s = _compute_timer_eta_s(assignment, due_ms)
            updates[f"update:{due_ms}:timer:{order_id}"] = eta_s
            pickup_ms = due_ms + eta_s * SECOND
    return updates


def _compute_timer_eta_s(assignment, ts):
    overdue_s = (ts - assignment["ts"]) / SECOND - assignment["current_eta_s"]
    return max(overdue_s / 2, MIN_TIMER_ETA_S)


def _find_silent_assignments(events):
    """Return the isolated assignments whose own ETA is so short that the timer's minimum exceeds the fallback's."""
    return {
        order_id: assignment
        for order_id, assignment in _find_isolated_assignments(events).items()
        if 0 < assignment.get("current_eta_s", 0) <= 2 * MIN_TIMER_ETA_S
    }


def _find_isolated_assignments(events):
    """Return, by order id, the assignments that are the only event of their order and courier, backfills aside."""
    backfilled_ids = find_backfilled_order_ids(events)
    current_events = [event for _, event in events if event.get("order_id") not in backfilled_ids]
    order_counts = Counter(event.get("order_id") for event in current_events)
    courier_counts = Counter(event.get("courier_id") for event in current_events)
    return {
        event["order_id"]: event
        for event in current_events
        if event.get("type") == "assigned"
        and order_counts[event["order_id"]] == courier_counts[event["courier_id"]] == 1
    }
