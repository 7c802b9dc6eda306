"""How extra fields and the events of declared sources reach operators, and how they are stored and erased."""

import pytest

from curbcast.features.listeners import PingListener, RideCompletionListener, SourceListener
from curbcast.schemas.events import OrderEvent, Ping, RideEvent, SourceEvent
from curbcast.schemas.internal import RelayedPings
from curbcast.schemas.settings import MINUTE
from curbcast.streams.kafka.partitioning import build_shard_ownership
from tests.harness.engine_harness import EngineHarness

TS = 1_717_401_600_000
EXTRAS = (("item_count", 3.0), ("vehicle_type", "tandem"))
FEATURES = """
[fields.pings]
item_count = "number"
vehicle_type = "category"
[sources.shifts]
fields = { courier_id = "category" }
[sources.weather]
"""


class Recorder(PingListener, RideCompletionListener, SourceListener):
    name = "recorder"

    def __init__(self, context):
        self.context = context
        self.received = []

    def on_pings(self, pings, start, end):
        self.received += self.context.current_pings.take_rows(pings["row_index"][start:end]).list_pings()

    def update_on_completion(self, request_id, ride):
        self.received.append(ride.extras)

    def update_on_source_event(self, event):
        self.received.append(event)


@pytest.fixture
def create_harness(tmp_path):
    path = tmp_path / "features.toml"
    path.write_text(FEATURES)
    return lambda **options: EngineHarness(
        ["pickup-eta"],
        configure_engine=lambda engine: engine.context.get_operator(Recorder),
        features=str(path),
        **options,
    )


def get_received(harness):
    return harness.context.get_operator(Recorder).received


def build_assignment(order_id, courier_id, ts, extras=()):
    return OrderEvent("assigned", order_id, ts, courier_id, 52.5, 13.4, extras=extras)


def test_outcomes_have_the_extra_fields_of_their_start_after_a_restart(create_harness):
    harness = create_harness()
    request = RideEvent("r", TS, origin_zone="a", dest_zone="b", extras=EXTRAS)
    harness.process_events([build_assignment("o", "c", TS, EXTRAS), request])
    harness.restart_engine()
    harness.process_events([OrderEvent("picked_up", "o", TS + MINUTE), RideEvent("r", TS + MINUTE, "completed")])
    assert harness.context.fleet.orders["o"].extras == EXTRAS
    assert get_received(harness) == [EXTRAS]


def test_extra_fields_change_no_prediction_id(create_harness):
    def list_prediction_ids(extras):
        harness = create_harness()
        harness.process_events([build_assignment(f"o{index}", "c", TS + index, extras) for index in range(2)])
        return [prediction.id for prediction in harness.predictions["pickup-eta"]]

    assert len(list_prediction_ids(())) == 3
    assert list_prediction_ids(EXTRAS) == list_prediction_ids(())


def test_a_relayed_ping_keeps_its_extra_fields(create_harness):
    pings = [Ping(f"c{index}", TS + index, 52.5, 13.4, extras=EXTRAS[index % 3 :]) for index in range(12)]
    first, second = (create_harness(ownership=build_shard_ownership([shard], 2)) for shard in range(2))
    misrouted_pings = first.process_events(pings).misrouted_pings[1]
    second.process_events([RelayedPings(TS + 12, misrouted_pings)])
    assert sorted(get_received(first) + get_received(second), key=lambda ping: ping.ts) == pings


def test_a_relayed_value_of_the_other_type_is_missing(create_harness):
    harness = create_harness()
    ping = Ping("c", TS, 52.5, 13.4, extras=(("item_count", "many"), ("vehicle_type", 2.0)))
    harness.process_events([RelayedPings(TS, [ping])])
    assert get_received(harness) == [Ping("c", TS, 52.5, 13.4)]


def test_a_source_is_deduplicated_by_id_across_restarts(create_harness):
    harness = create_harness()
    harness.process_events([SourceEvent(TS, "1", source="weather")])
    harness.restart_engine()
    new_events = [SourceEvent(TS, "1", source="shifts"), *[SourceEvent(TS, source="weather")] * 2]
    harness.process_events([*new_events, SourceEvent(TS + 1, "1", source="weather")])
    assert get_received(harness) == new_events


def test_an_erasure_leaves_no_extra_field(create_harness):
    harness = create_harness()
    events = [build_assignment("own", "c", TS, EXTRAS), build_assignment("reassigned", "c", TS, EXTRAS)]
    harness.process_events([*events, build_assignment("reassigned", "d", TS + MINUTE)])
    assert "tandem" in repr(harness.store.rows)
    harness.erase_courier("c", TS + MINUTE)
    harness.process_events([*events, SourceEvent(TS, extras=(("courier_id", "c"),), source="shifts")])
    assert "tandem" not in repr(harness.store.rows)
    assert get_received(harness) == []
