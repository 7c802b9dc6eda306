"""Generates a seeded event stream with duplicates, reassignments and out-of-order events."""

import random

from tests.harness.order_generator import generate_order_events
from tests.harness.reference_model import GPS_ROLLOVER_MS

START_MS = 1_709_280_000_000
HOUR = 3_600_000
SPECIAL_CHARACTER_IDS = ["a:b", "a|b", "{a}", "a b", "\x1b[31m", "🛵", "a%7Cb", '","promise":']
RIDE_OUTCOMES = ["completed"] * 9 + ["cancelled"]
# A repeat has the same id, with a later time and other zones.
REPEATED_REQUEST_FRACTION = 0.25
# Random coordinates, each in a zone of its own. A million events have more of them than the limit of zones.
GARBAGE_DESTINATION_FRACTION = 0.2
# The average number of events for one order or ride.
EVENTS_PER_JOB = 3.3
EVENTS_PER_DUPLICATE = 50
LATE_FRACTION = 0.1
MAX_DELAY_MS = 600_000
EVENTS_PER_ROLLOVER_PING = 97


class _EventGenerator:
    def __init__(self, rng, courier_ids, end_ms):
        self.events = []
        self._end_ms = end_ms
        self._rng = rng
        self._courier_ids = courier_ids
        self._base_locations = {
            courier_id: (52.5 + rng.random() / 20, 13.4 + rng.random() / 20) for courier_id in courier_ids
        }

    def add_ping(self, courier_id, ts):
        self.events.append(("courier-pings", {"courier_id": courier_id, "ts": ts} | self._sample_location(courier_id)))

    def add_rollover_pings(self):
        """Insert pings whose clock is 1,024 weeks behind: of known couriers, and of couriers with no other event."""
        for index in range(len(self.events) - 1, 0, -EVENTS_PER_ROLLOVER_PING):
            topic, event = self.events[index]
            if topic == "courier-pings":
                courier_id = self._rng.choice((event["courier_id"], f"rollover{index}"))
                ping = event | {"courier_id": courier_id, "ts": event["ts"] - GPS_ROLLOVER_MS}
                self.events.insert(index, (topic, ping))

    def add_order(self, order_id, ts):
        events = generate_order_events(self._rng, order_id, ts, self._end_ms, self._courier_ids, self._sample_location)
        self.events += [("order-events", event) for event in events]

    def add_ride(self, request_id, ts):
        rng = self._rng
        self._add_ride_request(request_id, ts)
        if rng.random() < REPEATED_REQUEST_FRACTION:
            self._add_ride_request(request_id, ts + rng.randrange(1, 300_000))
        outcome = {"type": rng.choice(RIDE_OUTCOMES), "ts": ts + rng.randrange(60_000, 900_000)}
        self.events.append(("ride-requests", {"request_id": request_id} | outcome))

    def duplicate_and_reorder_events(self):
        rng = self._rng
        events = self.events + rng.sample(self.events, len(self.events) // EVENTS_PER_DUPLICATE)
        arrival_times_ms = [
            event["ts"] + (rng.randrange(MAX_DELAY_MS) if rng.random() < LATE_FRACTION else 0) for _, event in events
        ]
        self.events = [events[index] for index in sorted(range(len(events)), key=arrival_times_ms.__getitem__)]

    def _add_ride_request(self, request_id, ts):
        rng = self._rng
        origin = self._sample_location(rng.choice(self._courier_ids), "origin_")
        origin["origin_zone"] = f"z{rng.randrange(5)}"
        if rng.random() < GARBAGE_DESTINATION_FRACTION:
            destination = {"dest_lat": round(rng.uniform(-80, 80), 6), "dest_lng": round(rng.uniform(-180, 180), 6)}
        else:
            destination = self._sample_location(rng.choice(self._courier_ids), "dest_")
            destination["dest_zone"] = f"z{rng.randrange(5)}"
        self.events.append(("ride-requests", {"request_id": request_id, "ts": ts} | origin | destination))

    def _sample_location(self, courier_id, field_prefix=""):
        lat, lng = self._base_locations[courier_id]
        return {
            f"{field_prefix}lat": round(lat + self._rng.random() / 1000, 6),
            f"{field_prefix}lng": round(lng + self._rng.random() / 1000, 6),
        }


def generate_events(seed, event_count, courier_count=40, duration_hours=6, ping_fraction=0.8, start_ms=START_MS):
    """Return about `event_count` (topic, event) pairs in arrival order.

    Each courier's last event is a ping, so its final position comes from a ping.
    """
    rng = random.Random(seed)
    duration_ms = duration_hours * HOUR
    courier_ids = [f"c{index}" for index in range(courier_count)]
    if courier_count >= len(SPECIAL_CHARACTER_IDS):
        courier_ids = (SPECIAL_CHARACTER_IDS + courier_ids)[:courier_count]
    generator = _EventGenerator(rng, courier_ids, start_ms + duration_ms)
    ping_probability = 1 - (1 - ping_fraction) / EVENTS_PER_JOB
    while len(generator.events) < event_count:
        ts = start_ms + rng.randrange(duration_ms)
        if rng.random() < ping_probability:
            generator.add_ping(rng.choice(courier_ids), ts)
        else:
            add_job = generator.add_order if rng.random() < 0.5 else generator.add_ride
            id_prefix = rng.choice(["", *SPECIAL_CHARACTER_IDS])
            add_job(f"{id_prefix}{len(generator.events)}", ts)
    generator.duplicate_and_reorder_events()
    generator.add_rollover_pings()
    for courier_id in courier_ids:
        generator.add_ping(courier_id, start_ms + duration_ms + HOUR // 2)
    return generator.events
