"""Extra fields and views in the requests of the ETA models: point-in-time values, for any batch size."""

import random
from itertools import batched

import msgspec
import pytest

from curbcast.models.task import DeployedModels
from curbcast.schemas.definitions.config import ETA_MODEL_NAMES
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import OrderEvent, Ping, RideEvent, SourceEvent
from curbcast.schemas.queries import Explanation, ExplanationQuery, OrderQuoteQuery, QuotedEta, TripQuoteQuery
from curbcast.schemas.settings import MINUTE
from curbcast.streams.query_runner import QueryRunner
from tests.features.eta.declared.helpers import START_MS, build_assignment, create_harness, log_feature
from tests.streams.query.test_explanations import build_linear_model

WINDOW_MS = 10 * MINUTE
STEP_MS = WINDOW_MS // 60
FEATURES = """
[fields.orders]
item_count = "number"
[fields.trips]
fare_class = "category"
[fields.pings]
battery = "number"
[sources.weather]
fields = { sky = "category" }

[views.store]
source = "orders"
event = "assigned"
key = "place_id"
aggregations = [{ name = "count", function = "count", window = "10m" }]
[views.rides]
source = "trips"
event = "requested"
aggregations = [{ name = "count", function = "count", window = "10m" }]
[views.courier]
source = "pings"
key = "courier_id"
aggregations = [{ name = "count", function = "count", window = "10m" }]
[views.fleet]
source = "pings"
aggregations = [{ name = "count", function = "count", window = "10m" }]
[views.weather]
source = "weather"
aggregations = [{ name = "sky", function = "last", field = "sky", window = "10m" }]
"""


def generate_events(seed):
    """Return events of every kind at distinct times, in order."""
    rng = random.Random(seed)
    events = []
    open_orders = []
    for index, ts in enumerate(sorted(rng.sample(range(START_MS + 1, START_MS + 40 * MINUTE, 2), 500))):
        courier_id = rng.choice("abc")
        match rng.choices(["ping", "assignment", "pickup", "ride", "weather"], [20, 2, 1.5, 3, 2])[0]:
            case "assignment":
                extras = (("item_count", float(index)),)
                place_id = rng.choice(["north", "south"])
                open_orders.append(
                    OrderEvent(
                        "assigned",
                        f"o{index}",
                        ts,
                        courier_id,
                        52.5,
                        13.4,
                        place_id=place_id,
                        extras=extras,
                        dropoff_lat=52.51,
                        dropoff_lng=13.41,
                    )
                )
                events.append(open_orders[-1])
            case "pickup" if open_orders:
                events.append(OrderEvent("picked_up", open_orders.pop(0).order_id, ts))
            case "ride":
                extras = (("fare_class", f"class {index}"),)
                events.append(RideEvent(f"r{index}", ts, "requested", 52.5, 13.4, 52.51, 13.41, extras=extras))
            case "weather":
                events.append(SourceEvent(ts, None, (("sky", f"sky {index}"),), "weather"))
            case _:
                extras = (("battery", float(index)),) if rng.random() < 0.7 else ()
                events.append(Ping(courier_id, ts, 52.5, 13.4, extras=extras))
    return events


def compute_expected_features(events, record):
    """Return the declared features of the log `record`, directly from `events`."""
    window = [event for event in events if (record.ts - WINDOW_MS) // STEP_MS * STEP_MS <= event.ts < record.ts]
    pings = [event for event in window if isinstance(event, Ping)]
    skies = [event.extras[0][1] for event in window if isinstance(event, SourceEvent)]
    expected = {
        "rides.count": sum(isinstance(event, RideEvent) for event in window),
        "fleet.count": len(pings),
        "weather.sky": skies[-1] if skies else None,
    }
    if record.request_id:
        return expected | dict(next(e for e in events if getattr(e, "request_id", None) == record.request_id).extras)
    assignment = next(event for event in events if getattr(event, "order_id", None) == record.order_id)
    batteries = [
        event.extras[0][1]
        for event in events
        if isinstance(event, Ping) and event.courier_id == record.courier_id and event.ts <= record.ts and event.extras
    ]
    return (
        expected
        | dict(assignment.extras)
        | {
            "battery": batteries[-1] if batteries else None,
            "store.count": sum(getattr(event, "place_id", None) == assignment.place_id for event in window),
            "courier.count": sum(ping.courier_id == record.courier_id for ping in pings),
        }
    )


@pytest.mark.parametrize(("seed", "batch_size"), [(0, 1), (1, 7), (2, 60), (3, 500)])
def test_every_request_has_the_values_at_its_own_time(tmp_path, seed, batch_size):
    events = generate_events(seed)
    harness = create_harness(tmp_path, FEATURES)
    records = []
    for index, batch in enumerate(batched(events, batch_size, strict=False)):
        records += harness.process_events(batch).feature_logs
        if batch_size > 1 and index % 5 == 4:
            harness.restart_engine()

    assert any(":ping:" in record.id for record in records)
    assert min(sum(record.task == name for record in records) for name in ETA_MODEL_NAMES) > 20
    for record in records:
        names = harness.engine.tasks[record.task].declared_features.names
        assert {name: record.features[name] for name in names} == compute_expected_features(events, record), record.id


def test_order_field_overrides_ping_field_and_follows_the_latest_assignment(tmp_path):
    features = '[fields.orders]\nvehicle = "category"\n[fields.pings]\nvehicle = "category"\n'
    harness = create_harness(tmp_path, features)
    ping = Ping("c", START_MS, 52.5, 13.4, extras=(("vehicle", "bike"),))
    assert log_feature(harness, [ping, build_assignment("o", 1, "c")], "vehicle") == ["bike"]
    harness.process_events([build_assignment("o", 2, "c", vehicle="van")])
    assert log_feature(harness, [Ping("c", START_MS + 2 * MINUTE, 52.5, 13.4)], "vehicle") == ["van"]


def test_stored_value_of_another_type_is_missing(tmp_path):
    harness = create_harness(tmp_path, '[fields.orders]\nsize = "number"\ncolour = "category"\n')
    [record] = harness.process_events([build_assignment("o", size="large", colour=1.0, undeclared=2.0)]).feature_logs
    assert (record.features["size"], record.features["colour"]) == (None, None)


def test_models_key_narrows_fields_and_views(tmp_path):
    features = """
[fields.orders]
item_count = { type = "number", models = ["delivery-eta"] }
[views.rides]
source = "trips"
event = "requested"
models = ["trip-eta"]
aggregations = [{ name = "count", function = "count", window = "10m" }]
"""
    tasks = create_harness(tmp_path, features).engine.tasks
    assert tasks["pickup-eta"].feature_names == type(tasks["pickup-eta"]).feature_names
    assert tasks["trip-eta"].feature_names == (*type(tasks["trip-eta"]).feature_names, "rides.count")


def test_field_with_the_name_of_a_built_in_feature_is_refused(tmp_path):
    with pytest.raises(CurbcastError, match="`distance_m` has the name of a built-in feature of trip-eta"):
        create_harness(tmp_path, '[fields.trips]\ndistance_m = "number"\n')


def test_field_may_have_the_name_of_an_internal_column(tmp_path):
    harness = create_harness(tmp_path, '[fields.orders]\nnow = "number"\n')
    assert log_feature(harness, [build_assignment("o", now=3.0)], "now") == [3]


def test_quotes_and_explanations_have_the_declared_features(tmp_path):
    model = build_linear_model({"item_count": 10, "store.count": 100, "battery": 1, "doubled_count": 1})
    trip_model = build_linear_model({"rides.count": 7})
    harness = create_harness(tmp_path, FEATURES, "def doubled_count(columns):\n    return 2 * columns['fleet.count']\n")
    harness.models = {"pickup-eta": DeployedModels(model), "trip-eta": DeployedModels(trip_model)}
    ride = RideEvent("r", START_MS, "requested", 52.5, 13.4, 52.51, 13.41)
    weather = SourceEvent(START_MS, None, (("sky", "clear"),), "weather")
    ping = Ping("c", START_MS, 52.5, 13.4, extras=(("battery", 5.0),))
    harness.process_events([ping, ride, weather, build_assignment("earlier", 1, "d", item_count=1.0)])
    assignment = build_assignment("o", 2, "c", item_count=3.0)
    runner = QueryRunner(harness.engine)

    [(_, quote)] = runner.run_query(OrderQuoteQuery(assignment, ["c"], None), harness.models).quotes
    trip_query = TripQuoteQuery(msgspec.structs.replace(ride, request_id="later", ts=assignment.ts))
    trip_quote = msgspec.json.decode(runner.run_query(trip_query, harness.models).body, type=QuotedEta)
    harness.process_events([assignment], checkpoint=False)
    query = ExplanationQuery(order_id="o", task_name="pickup-eta", ts=assignment.ts + 1000)
    explanation = msgspec.json.decode(runner.run_query(query, harness.models).body, type=Explanation)

    assert quote.pickup.eta_s == harness.predictions["pickup-eta"][-1].eta_s == 100 + 30 + 100 + 5 + 2
    assert trip_quote.eta_s == 107
    assert explanation.features["weather.sky"] == "clear"
    seconds_by_group = {item.group: item.seconds for item in explanation.contributions}
    assert (seconds_by_group["item_count"], seconds_by_group["store"]) == (30, 200)
