"""A tick's ride events are applied in one run only if nothing can observe the difference."""

import pytest

from curbcast.features.fleet.orders import OrderProcessor
from curbcast.features.fleet.rides import RideProcessor
from curbcast.features.listeners import OrderStateListener
from curbcast.features.operator import Operator
from curbcast.models.pickup.task import PickupTask
from curbcast.schemas.events import RideEvent
from tests.features.fleet.test_order_outputs import START_MS, make_assignment
from tests.harness.engine_harness import EngineHarness

TASK_NAMES = ["pickup-eta", "delivery-eta", "trip-eta", "parking", "od-demand"]
TIME_ORDER = ["requested", "assigned"]


class CustomOperator(Operator, OrderStateListener):
    name = "custom"

    def update_on_order(self, transition):
        pass


def list_applied_types(harness, monkeypatch):
    """Process a ride request and a later assignment in one tick, and return their types in the order of application."""
    applied_types = []
    for processor in (OrderProcessor, RideProcessor):
        monkeypatch.setattr(processor, "apply_event", lambda _self, event, _mode: applied_types.append(event.type))
    request = RideEvent("r", START_MS + 1, "requested", 52.5, 13.4, 52.6, 13.5)
    harness.process_events([request, make_assignment(2, "c")])
    return applied_types


@pytest.mark.parametrize(
    ("required_feature", "expected"),
    [("parking_arrivals", TIME_ORDER[::-1]), ("trips_slowdown", TIME_ORDER), ("requests_near", TIME_ORDER)],
)
def test_features_of_rides_keep_the_time_order(required_feature, expected, monkeypatch):
    monkeypatch.setattr(PickupTask, "get_required_features", lambda *_: frozenset([required_feature]))
    assert list_applied_types(EngineHarness(TASK_NAMES), monkeypatch) == expected


def test_custom_operator_keeps_the_time_order(monkeypatch):
    harness = EngineHarness(TASK_NAMES)
    harness.context.get_operator(CustomOperator)
    assert list_applied_types(harness, monkeypatch) == TIME_ORDER
