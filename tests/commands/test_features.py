import json

import pytest

from curbcast.cli import main
from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.settings import Settings
from curbcast.streams.engine import Engine
from tests.schemas.helpers import write_input_file

FEATURES = """
[fields.orders]
vehicle_type = "category"

[views.store]
source = "orders"
key = "place_id"
aggregations = [
  { name = "count_1h", function = "count", window = "1h" },
  { name = "count_1d", function = "count", window = "1d", models = ["delivery-eta"] },
]
"""


@pytest.fixture
def features_path(tmp_path):
    return str(write_input_file(tmp_path, FEATURES, "features.toml"))


def test_json_lists_the_columns_of_every_model_with_their_sources(features_path, tmp_path, capsys):
    derived_path = str(
        write_input_file(tmp_path, "def half_hour(columns):\n    return columns['hour'] / 2\n", "own.py")
    )
    assert main(["features", "--features", features_path, "--derived-features", derived_path, "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert list(listing["models"]) == list(TASK_SPECS)
    assert listing["unused"] == []
    for name, task in Engine(Settings(features=features_path, derived_features=derived_path)).tasks.items():
        assert tuple(entry["name"] for entry in listing["models"][name]) == task.feature_names
    entries = {entry["name"]: entry for entry in listing["models"]["delivery-eta"]}
    sources = [entries[name]["source"] for name in ("distance_m", "vehicle_type", "store.count_1d", "half_hour")]
    assert sources == ["built-in", "field", "view", "derived"]
    assert entries["distance_m"]["definition"].startswith("curbcast.features.eta.pickup_providers.")


def test_text_names_the_features_that_no_selected_model_takes(features_path, capsys):
    assert main(["features", features_path, "--predict", "pickup-eta"]) == 0
    output = capsys.readouterr().out
    assert "count() of assigned orders by place_id over 3600 s in steps of 60 s" in output
    assert output.endswith(f"none of these models: store.count_1d\n{features_path} is valid.\n")
    assert "trip-eta" not in output


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('"count", window = "1h"', '"mean", field = "place_id", window = "1h"', "aggregations[0].field`: `mean` needs"),
        ("vehicle_type", "distance_m", "`distance_m` has the name of a built-in feature of pickup-eta"),
    ],
)
def test_invalid_file_exits_with_the_key_and_the_rule(tmp_path, capsys, old_text, new_text, message):
    path = write_input_file(tmp_path, FEATURES.replace(old_text, new_text), "features.toml")
    assert main(["features", str(path), "--json"]) == 1
    output = capsys.readouterr()
    assert message in output.err
    assert not output.out
