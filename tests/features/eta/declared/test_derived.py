"""Derived features: their values, their failures, and the errors in their module."""

import pytest

from curbcast.schemas.definitions import pin_feature_definitions
from curbcast.schemas.definitions.derived import load_derived_features
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings
from tests.features.eta.declared.helpers import build_assignment, create_harness, log_feature, write_file

FIELDS = '[fields.orders]\nitem_count = "number"\nvehicle_type = "category"\n'
ORDERS = [
    build_assignment("a", item_count=2.0, vehicle_type="bike"),
    build_assignment("b", 1, item_count=0.0, vehicle_type="van"),
    build_assignment("c", 2),
]
FAILURE_COUNTER = "pickup-eta requests on which the derived feature result failed"


def create_pickup_harness(directory, source):
    return create_harness(directory, FIELDS, source, ["pickup-eta"])


def test_function_reads_fields_categories_and_earlier_functions(tmp_path):
    source = """
def bike_items(columns):
    items = columns["item_count"]
    items *= columns["vehicle_type"] == "bike"
    return items

def result(columns):
    return 1 / columns["bike_items"] + columns["item_count"] + 0 * columns["hour"]
"""
    harness = create_pickup_harness(tmp_path, source)
    records = harness.process_events(ORDERS).feature_logs
    assert [record.features["bike_items"] for record in records] == [2, 0, None]
    assert [record.features["result"] for record in records] == [2.5, None, None]
    assert FAILURE_COUNTER not in harness.diagnostic_counts


@pytest.mark.parametrize(
    "body",
    [
        "raise RuntimeError",
        "raise SystemExit",
        "return columns['unknown']",
        "return columns['result']",
        "return 1.0",
        "return None",
        "return [1.0]",
        "return columns['item_count'][:, None]",
        "return ['text'] * len(columns['hour'])",
    ],
)
def test_failure_is_missing_and_counted(tmp_path, body):
    harness = create_pickup_harness(tmp_path, f"def result(columns):\n    {body}\n")
    assert log_feature(harness, ORDERS, "result") == [None] * 3
    assert harness.diagnostic_counts[FAILURE_COUNTER] == 3
    assert len(harness.predictions["pickup-eta"]) == 3


def test_failure_on_one_request_leaves_the_rest_of_its_batch(tmp_path):
    source = "def result(columns):\n    return [len(name) for name in columns['vehicle_type']]\n"
    harness = create_pickup_harness(tmp_path, source)
    assert log_feature(harness, ORDERS, "result") == [4, 3, None]
    assert harness.diagnostic_counts[FAILURE_COUNTER] == 1


def test_function_makes_the_cross_model_features_required(tmp_path):
    harness = create_pickup_harness(tmp_path, "def result(columns):\n    return columns['requests_near']\n")
    harness.process_events(ORDERS)
    assert "requests_near" in harness.context.required_features["pickup-eta"]


def test_models_variable_narrows_a_function(tmp_path):
    harness = create_harness(tmp_path, "", "MODELS = {'result': ['trip-eta']}\ndef result(columns): ...\n")
    assert harness.engine.tasks["trip-eta"].declared_features.names == ("result",)
    assert harness.engine.tasks["pickup-eta"].declared_features.names == ()


@pytest.mark.parametrize(
    ("source", "expected_message"),
    [
        ("def broken(:", "cannot import .* SyntaxError"),
        ("import no_such_package", "cannot import .* ModuleNotFoundError"),
        ("def _helper(columns): ...", "1 to 200 public functions, not 0"),
        ("def helper(first, second): ...", "`helper`: a feature's function takes one argument"),
        ("MODELS = {'resul': []}\ndef result(columns): ...", "did you mean `result`"),
        ("MODELS = {'result': ['parking']}\ndef result(columns): ...", "'parking' is not one of"),
        ("def hour(columns): ...", "`hour` has the name of a built-in feature of pickup-eta"),
        ("def item_count(columns): ...", "`item_count` has the name of an extra field"),
    ],
)
def test_invalid_module_is_refused(tmp_path, source, expected_message):
    with pytest.raises(CurbcastError, match=expected_message):
        create_pickup_harness(tmp_path, source)


def test_fingerprint_follows_code_and_its_dependencies_only(tmp_path):
    def compute_fingerprint(source):
        return load_derived_features(Settings(derived_features=write_file(tmp_path, "a.py", source)))[0].fingerprint

    source = (
        "SCALE = 2\ndef _scale(x):\n    return x * SCALE\ndef result(columns):\n    return _scale(columns['hour'])\n"
    )
    expected = compute_fingerprint(source)
    documented_source = source.replace("(columns):\n", '(columns):\n    """Text."""\n    # Text.\n')
    assert compute_fingerprint(f"{documented_source}OTHER = SCALE\ndef other(columns): ...\n") == expected
    for old, new in [("= 2", "= 3"), ("x * ", "x + "), ("hour", "weekday")]:
        assert compute_fingerprint(source.replace(old, new)) != expected


def test_module_is_found_by_name_and_pinned(tmp_path, monkeypatch):
    write_file(tmp_path, "fleet_features.py", "def first(columns): ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    settings = Settings(derived_features="fleet_features")
    pinned_settings = pin_feature_definitions(settings)
    write_file(tmp_path, "fleet_features.py", "def second(columns): ...\n")
    assert [feature.name for feature in load_derived_features(pinned_settings)] == ["first"]
    assert [feature.name for feature in load_derived_features(settings)] == ["second"]
    with pytest.raises(CurbcastError, match=r"importable module, not 'absent\.module'"):
        load_derived_features(Settings(derived_features="absent.module"))
