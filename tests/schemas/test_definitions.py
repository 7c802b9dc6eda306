"""The `features` file: what it declares, its fingerprints, and the message for each mistake."""

import pytest

from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.schemas.definitions import load_feature_definitions, pin_feature_definitions
from curbcast.schemas.definitions.parser import RESERVED_SOURCE_NAMES, parse_feature_definitions
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import HOUR, MINUTE, Settings

FEATURES = """
[fields.orders]
vehicle_type = "category"
item_count = "number"

[sources.weather]
fields = { rain_mm = "number" }

[views.store]
source = "orders"
event = "picked_up"
key = "place_id"
models = ["pickup-eta"]
skip = [{ field = "vehicle_type", is = ["van", "car"] }]
aggregations = [
  { name = "order_count_15m", function = "count", window = "15m" },
  { name = "wait_p90", function = "quantile", q = 0.9, field = "duration_s", window = "1h", step = "5m" },
]

[views.weather]
source = "weather"
aggregations = [{ name = "rain_mm", function = "last", field = "rain_mm", window = "3h" }]
"""


def parse_edited(old="", new=""):
    assert old in FEATURES
    return parse_feature_definitions(FEATURES.replace(old, new, 1), "features.toml")


def get_fingerprint(old="", new=""):
    return parse_edited(old, new).views[0].aggregations[1].fingerprint


def test_a_file_gives_typed_definitions():
    definitions = parse_edited()
    fields = [(field.name, field.kind) for field in definitions.get_fields("orders")]
    assert fields == [("item_count", "number"), ("vehicle_type", "category")]
    assert [field.name for field in definitions.get_fields("weather")] == ["rain_mm"]
    count, quantile = definitions.views[0].aggregations
    assert (count.feature_name, count.window_ms, count.step_ms) == ("store.order_count_15m", 15 * MINUTE, 15_000)
    assert (quantile.q, quantile.window_ms, quantile.step_ms) == (0.9, HOUR, 5 * MINUTE)
    assert quantile.models == ("pickup-eta",)
    assert definitions.views[0].selection.skip_rules[0].conditions[0].matches_value("Van")
    assert definitions.views[1].selection.key is None


@pytest.mark.parametrize(
    ("old", "new", "is_equal"),
    [
        ('"1h"', '"60m"', True),
        ('["van", "car"]', '["car", "van"]', True),
        ('["pickup-eta"]', "[]", True),
        ('"1h"', '"2h"', False),
        ('"5m"', '"6m"', False),
        ("0.9", "0.5", False),
        ('"car"', '"bike"', False),
        ("picked_up", "delivered", False),
        ("place_id", "zone", False),
    ],
)
def test_a_fingerprint_changes_only_with_the_computation(old, new, is_equal):
    assert (get_fingerprint(old, new) == get_fingerprint()) == is_equal


def test_a_fingerprint_is_stable_across_releases():
    assert get_fingerprint() == "9046c8b0b0efc9e0"


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("[fields.orders]", "[fields.order]", "`fields.order`: 'order' is not one of orders, trips, pings; did you"),
        ("[fields.orders]", "[field.orders]", "`field`: 'field' is not one of version, fields"),
        ("item_count =", "Place_ID =", "`fields.orders.Place_ID`: orders has a built-in field"),
        ("item_count =", "picked_up_at =", "`fields.orders.picked_up_at`: orders has a built-in field"),
        ("item_count =", '"a.b" =', "`fields.orders.a.b`: a name has 1 to 64"),
        ("item_count =", "Vehicle_Type =", "differs from another field only in case"),
        ('= "number"', '= "int"', "`fields.orders.item_count`: 'int' is not one of number, category"),
        ("[sources", '[fields.pings]\nitem_count = "category"\n[sources', "`fields.pings.item_count`: must have the"),
        ("sources.weather", "sources.control", "`sources.control`: the name is that of a built-in"),
        ("{ rain_mm", "{ ts", "`sources.weather.fields.ts`: weather has a built-in field"),
        ('source = "weather"', 'source = "wether"', "`views.weather.source`: 'wether' is not one of"),
        ('source = "weather"', 'source = "weather"\nevent = "x"', "`views.weather.event`: applies only to orders"),
        ('source = "weather"', 'source = "weather"\nkey = "zone"', "`views.weather.key`: 'zone' is not one of"),
        ('source = "weather"', "", "`views.weather`: Object missing required field `source`"),
        ("picked_up", "completed", "`views.store.event`: 'completed' is not one of assigned"),
        ("picked_up", "assigned", "`views.store.aggregations[1].field`: only an outcome"),
        ("place_id", "item_count", "`views.store.key`: must be an id or a category"),
        ("pickup-eta", "parking", "`views.store.models`: 'parking' is not one of pickup-eta"),
        ('field = "vehicle_type"', 'field = "vehicle"', "`views.store.skip[0].field`: 'vehicle' is not one of"),
        (', is = ["van", "car"]', "", "`views.store.skip[0]`: each `skip` needs"),
        ('"count"', '"avg"', "`views.store.aggregations[0].function`: 'avg' is not one of count"),
        ('"count"', '"sum"', "`views.store.aggregations[0].field`: is required for `sum`"),
        ('"duration_s"', '"vehicle_type"', "`quantile` needs a number, but `vehicle_type` is a category"),
        ("q = 0.9, ", "", "`views.store.aggregations[1].q`: `quantile` requires `q`"),
        ("0.9", "90", "`views.store.aggregations[1].q`: Expected `float` <= 1.0"),
        ("wait_p90", "order_count_15m", "`views.store.aggregations[1].name`: the view already has"),
        ('"15m"', '"15 min"', "`views.store.aggregations[0].window`: '15 min' is not a duration"),
        ('"15m"', '"0s"', "`views.store.aggregations[0].window`: must be from 1s to 366d"),
        ('"5m"', '"2h"', "`views.store.aggregations[1].step`: must be from 1/10080 of `window`"),
        ('"5m"', '"0s"', "`views.store.aggregations[1].step`: must be from 1/10080 of `window`"),
        ("step =", "stpe =", "`views.store.aggregations[1].stpe`: 'stpe' is not one of"),
        ("item_count =", "".join(f'f{index} = "number"\n' for index in range(64)) + "x =", "at most 64 fields"),
        ("[views.weather]", "[views.store]", "is not valid TOML"),
    ],
)
def test_a_mistake_is_reported_with_its_key_and_rule(old, new, expected_message):
    with pytest.raises(CurbcastError) as error:
        parse_edited(old, new)
    assert expected_message in str(error.value)


def test_no_source_can_take_the_name_of_an_output_topic():
    assert set(PREDICTION_TOPICS) <= set(RESERVED_SOURCE_NAMES)


def test_pinned_definitions_ignore_a_later_edit(tmp_path):
    path = tmp_path / "features.toml"
    path.write_text(FEATURES, "utf-8-sig")
    settings = Settings(features=str(path))
    pinned_settings = pin_feature_definitions(settings)
    path.write_text("")
    assert load_feature_definitions(pinned_settings) == parse_edited()
    assert load_feature_definitions(settings).views == ()
