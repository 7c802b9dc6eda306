"""Quotes and explanations of models that read declared fields and views."""

import msgspec
import pytest

from curbcast.models.task import DeployedModels
from curbcast.schemas.events import Ping, RideEvent
from curbcast.schemas.queries import QuotedEta, TripQuoteQuery
from curbcast.streams.query_runner import QueryRunner
from tests.harness.engine_harness import EngineHarness
from tests.harness.engine_state import capture_state
from tests.models.pickup.helpers import LAT, LNG, make_assigned_event, to_timestamp_ms
from tests.streams.query.helpers import assert_quote_equals_record, build_linear_model, explain_order, quote_order

FEATURES = """
[fields.orders]
item_count = "number"
vehicle_type = "category"

[fields.pings]
battery = "number"

[fields.trips]
seat_count = "number"

[views.store]
source = "orders"
event = "assigned"
key = "place_id"
aggregations = [{ name = "order_count", function = "count", window = "15m" }]
"""


@pytest.fixture
def harness(tmp_path):
    (tmp_path / "features.toml").write_text(FEATURES)
    models = {
        "pickup-eta": DeployedModels(build_linear_model({"item_count": 10, "battery": 1, "store.order_count": 1000})),
        "trip-eta": DeployedModels(build_linear_model({"seat_count": 7}, "trip-eta")),
    }
    harness = EngineHarness(list(models), models=models, features=str(tmp_path / "features.toml"), log_features=1.0)
    pings = [
        Ping(courier_id, to_timestamp_ms(0), LAT, LNG, extras=(("battery", battery),))
        for courier_id, battery in (("a", 1.0), ("b", 2.0))
    ]
    harness.process_events([*pings, make_assigned_event("first", 1, "b", place_id="p", extras=(("item_count", 1.0),))])
    return harness


def test_order_quote_equals_the_promise_and_leaves_no_trace(harness):
    assignment = make_assigned_event("new", 5, "b", place_id="p", extras=(("item_count", 3.0), ("vehicle_type", "van")))
    state = capture_state(harness)
    quotes = quote_order(harness, assignment, ["b", "a"])
    assert capture_state(harness) == state
    assert {courier_id: quote.pickup.eta_s for courier_id, quote in quotes.items()} == {"a": 1131, "b": 1132}
    assert not any(harness.process_events(watermark_ms=assignment.ts).predictions.values())
    assert_quote_equals_record(quotes["b"].pickup, harness.process_events([assignment]).predictions["pickup-etas"][0])


def test_trip_quote_reads_its_declared_field(harness):
    request = RideEvent("r", to_timestamp_ms(5), "requested", LAT, LNG, LAT + 0.01, LNG, extras=(("seat_count", 2.0),))
    result = QueryRunner(harness.engine).run_query(TripQuoteQuery(request), harness.models)
    quote = msgspec.json.decode(result.body, type=QuotedEta)
    (record,) = harness.process_events([request]).predictions["trip-etas"]
    assert quote == QuotedEta(114, record.low_s, record.high_s, None, record.model)
    assert record.eta_s == 114


def test_each_field_and_view_is_a_group_of_the_explanation(harness):
    assignment = make_assigned_event("new", 5, "b", place_id="p", extras=(("item_count", 3.0), ("vehicle_type", "van")))
    predictions = harness.process_events([assignment]).predictions
    explanation, seconds = explain_order(harness, "new", to_timestamp_ms(60))
    assert explanation.features["vehicle_type"] == "van"
    assert explanation.base_s == 100
    assert {group: value for group, value in seconds.items() if value} == {
        "item_count": 30,
        "battery": 2,
        "store": 2000,
    }
    assert predictions["pickup-etas"][0].eta_s == 1132
