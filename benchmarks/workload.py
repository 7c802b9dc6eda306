"""The workload that the speed benchmarks share: the demo's simulated city with a large fleet."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

import msgspec

from curbcast.demo.scenario import DEMO_SCENARIO
from curbcast.schemas.events import INPUT_TOPICS, KEY_FIELDS, InputEvent, Report
from curbcast.schemas.settings import HOUR, MINUTE, Settings
from curbcast.simulator.scenario import Scenario
from curbcast.simulator.simulation import simulate_events
from curbcast.streams.kafka.clients import CheckedProducer
from curbcast.streams.kafka.topics import ensure_topics

TOPIC_BY_EVENT_TYPE = {event_type: name for name, event_type in INPUT_TOPICS.items()}
DAILY_RIDES_PER_COURIER = 75
PING_INTERVAL_S = 11
# For each courier, in the benchmarks of the state's size.
ORDERS_PER_DAY = 25
RIDES_PER_DAY = 25


def build_workload_scenario(courier_count: int = 5000) -> Scenario:
    """Returns a scenario that starts at 09:30, with about 96% pings, 2% order events and 2% ride events."""
    return replace(
        DEMO_SCENARIO,
        start=DEMO_SCENARIO.start + 9 * HOUR + 30 * MINUTE,
        couriers=courier_count,
        shifts=False,
        ping_s=PING_INTERVAL_S,
        rides_per_day=DAILY_RIDES_PER_COURIER * courier_count,
    )


def generate_workload_events(event_count: int, courier_count: int = 5000) -> Iterator[InputEvent]:
    """Returns the scenario's first `event_count` events, without parking reports."""
    events = simulate_events(build_workload_scenario(courier_count))
    return islice((event for event in events if not isinstance(event, Report)), event_count)


def publish_workload(settings: Settings, events: Iterable[InputEvent], random_keys: bool = False) -> Counter[str]:
    """Publishes `events` as JSON. Returns their counts by `type`, or by topic for events without that field."""
    ensure_topics(settings)
    producer = CheckedProducer(settings, linger_ms=20)
    rng = random.Random(0)
    event_counts = Counter[str]()
    for event in events:
        topic_name = TOPIC_BY_EVENT_TYPE[type(event)]
        key = str(rng.random()) if random_keys else getattr(event, KEY_FIELDS[topic_name])
        producer.send_record(settings.topic(topic_name), msgspec.json.encode(event), key)
        event_counts[getattr(event, "type", topic_name)] += 1
    producer.flush()
    return event_counts


def format_event_counts(event_counts: Counter[str]) -> str:
    total = event_counts.total()
    percentages = [f"{count / total:.1%} {name}" for name, count in event_counts.most_common()]
    return f"{total:,} events: {', '.join(percentages)}"
