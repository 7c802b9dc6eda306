"""Builds view definitions, and computes their values directly from lists of events."""

import math

import numpy as np
import pytest

from curbcast.features.views.view_operator import ViewOperator
from curbcast.schemas.events import OrderEvent
from tests.harness.engine_harness import EngineHarness

START_MS = 1_750_000_800_000
FUNCTIONS = ("count", "sum", "mean", "min", "max", "std", "last", "quantile", "distinct_count")
QUANTILE = 0.7
STORE_VIEW = """
[fields.orders]
item_count = "number"

[views.store]
source = "orders"
key = "place_id"
aggregations = [
  { name = "orders", function = "count", window = "15m", step = "1m" },
  { name = "items", function = "sum", field = "item_count", window = "15m", step = "1m" },
  { name = "couriers", function = "distinct_count", field = "courier_id", window = "15m", step = "1m" },
]
"""


def format_view(name, source, field, *, event=None, key=None, window="10m", step=None, skip=None):
    """Return the TOML of a view with every function of `field`."""
    lines = [f"[views.{name}]", f'source = "{source}"']
    lines += [f'{option} = "{value}"' for option, value in (("event", event), ("key", key)) if value]
    lines += [f"skip = {skip}"] if skip else []
    lines.append("aggregations = [")
    for function in FUNCTIONS:
        options = f', step = "{step}"' if step else ""
        options += f", q = {QUANTILE}" if function == "quantile" else ""
        lines.append(
            f'{{ name = "{function}", function = "{function}", field = "{field}", window = "{window}"{options} }},'
        )
    return "\n".join([*lines, "]", ""])


def build_settings(text):
    return {"features": "features.toml", "features_text": text}


def start_harness(text, **options):
    """Return a harness without tasks whose features file is `text`."""
    return EngineHarness([], **build_settings(text), **options)


def get_views(harness):
    return harness.context.get_operator(ViewOperator)


def read_values(harness, entity, ts):
    """Return every aggregation's value for the order or request `entity` at `ts`, by feature name."""
    views = get_views(harness)
    values = views.create_reader(views.aggregations).read_entity(entity, ts).tolist()
    return {aggregation.feature_name: value for aggregation, value in zip(views.aggregations, values, strict=True)}


def build_assignment(order_id, ts, courier_id="c1", place_id="p1", **extras):
    return OrderEvent(
        "assigned", order_id, ts, courier_id, 40.7, -74.0, place_id=place_id, extras=tuple(sorted(extras.items()))
    )


def compute_directly(function, samples):
    """Return `function` of `samples`, which are (ts, value) pairs."""
    values = [value for _, value in sorted(samples)]
    if function in ("count", "sum", "distinct_count"):
        return {"count": len(values), "sum": sum(values), "distinct_count": len(set(values))}[function]
    if not values:
        return math.nan
    if function == "last":
        return values[-1]
    return np.quantile(values, QUANTILE) if function == "quantile" else getattr(np, function)(values)


def assert_matches_direct_computation(aggregation, value, samples, ts):
    """`samples` are those of the key that precede the read at `ts`."""
    start_ms = (ts - aggregation.window_ms) // aggregation.step_ms * aggregation.step_ms
    expected = compute_directly(aggregation.function, [sample for sample in samples if sample[0] >= start_ms])
    tolerance = 0.02 if aggregation.function == "quantile" else 1e-9
    actual = math.nan if value is None else value
    assert actual == pytest.approx(expected, rel=tolerance, abs=1e-5, nan_ok=True), aggregation.feature_name
