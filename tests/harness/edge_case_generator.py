"""Generates wrong device clocks, backfilled orders, silent couriers and requests for the fallback's rules.

Each case has couriers of its own, whose ids end in `suffix`, so other events do not change its expected outputs.
"""

from tests.harness.reference_etas import DEMO_CITY_CENTER
from tests.harness.reference_model import DAY, GPS_ROLLOVER_MS, MINUTE, SECOND

BERLIN = (52.5, 13.4)
# 0, 67 and 133 km north of the demo city's center, and on another continent.
REQUEST_POINTS = [*((DEMO_CITY_CENTER[0] + degrees, DEMO_CITY_CENTER[1]) for degrees in (0, 0.6, 1.2)), BERLIN]


def generate_clock_pings(rng, suffix, published_at_ms):
    """Return pings from wrong clocks. `published_at` is the Kafka timestamp that each record must be given."""
    skews_ms_by_courier = {
        "fast-once": [rng.randrange(MINUTE, 10 * MINUTE), -rng.randrange(20 * SECOND)],
        "always-fast": [rng.randrange(31 * SECOND, 5 * MINUTE), rng.randrange(6 * MINUTE, 10 * MINUTE)],
        "within-tolerance": [rng.randrange(30 * SECOND)],
        "beyond-max-future": [rng.randrange(11 * MINUTE, DAY)],
        "rollover": [-GPS_ROLLOVER_MS],
        "reset": [-15 * 365 * DAY],
        "reset-once": [-15 * 365 * DAY, 0],
    }
    pings = [
        {
            "courier_id": f"{name}-{suffix}",
            "ts": published_at_ms + skew_ms,
            "published_at": published_at_ms,
            "lat": round(52.5 + rng.random() / 1000, 6),
            "lng": 13.4,
        }
        for name, skews_ms in skews_ms_by_courier.items()
        for skew_ms in skews_ms
    ]
    return [("courier-pings", ping) for ping in rng.sample(pings, len(pings))]


def generate_backfill(rng, suffix, ts):
    """Return an order that has expired by `ts`, and then the same courier's current order."""
    courier_id = f"backfilled-{suffix}"
    return [
        _make_assignment(f"old-{suffix}", ts - rng.randrange(3 * DAY, 25 * DAY), BERLIN, courier_id=courier_id),
        _make_assignment(f"current-{suffix}", ts, BERLIN, courier_id=courier_id),
    ]


def generate_silent_order(suffix, ts, current_eta_s):
    """Return an assignment in the second of `ts` whose courier sends nothing."""
    return [_make_assignment(f"silent-{suffix}", ts // SECOND * SECOND, BERLIN, current_eta_s=current_eta_s)]


def generate_fallback_requests(rng, suffix, ts):
    """Return, for each of `REQUEST_POINTS`, a ride to it and orders with the user's own estimates."""
    events = []
    for index, point in enumerate(REQUEST_POINTS):
        current_eta = {"current_eta_s": rng.randrange(100, 3000)}
        route_eta = {"route_eta_s": rng.randrange(100, 3000)}
        for name, estimates in {"current": current_eta, "route": route_eta, "both": current_eta | route_eta}.items():
            courier_location = {"courier_lat": point[0] + 0.05, "courier_lng": point[1]}
            events.append(_make_assignment(f"{name}-eta-{index}-{suffix}", ts, point, **estimates, **courier_location))
        origin = {"origin_lat": DEMO_CITY_CENTER[0], "origin_lng": DEMO_CITY_CENTER[1], "origin_zone": "z0"}
        destination = {"dest_lat": point[0], "dest_lng": point[1], "dest_zone": "z1"}
        events.append(("ride-requests", {"request_id": f"ride-{index}-{suffix}", "ts": ts} | origin | destination))
    return events


def insert_edge_cases(rng, events, group_count):
    """Insert `group_count` groups of all cases except clocks into the third quarter of `events`, in place.

    The watermark has advanced by then, and the stream lasts long enough for timers to fire.
    """
    indexes = sorted(rng.sample(range(len(events) // 2, len(events) * 3 // 4), group_count), reverse=True)
    for index in indexes:
        ts = max(event["ts"] for _, event in events[:index])
        events[index:index] = [
            *generate_backfill(rng, index, ts),
            *generate_silent_order(index, ts + SECOND, rng.randint(1, 60)),
            *generate_fallback_requests(rng, index, ts),
        ]


def _make_assignment(order_id, ts, point, **fields):
    lat, lng = point
    event = {"type": "assigned", "order_id": order_id, "ts": ts, "courier_id": f"courier-of-{order_id}"}
    return "order-events", event | {"lat": lat, "lng": lng} | fields
