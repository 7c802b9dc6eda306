"""Builders of orders with a drop-off point, and shortcuts for running `delivery-eta` on them."""

from tests.harness.engine_harness import EngineHarness
from tests.models.pickup.helpers import LNG, make_assigned_event, offset_latitude

TASK_NAME = "delivery-eta"
BOTH_TASKS = "pickup-eta,delivery-eta"


def make_delivery_event(order_id, seconds, courier_id="c", metres=0, dropoff_metres=2000, **fields):
    """Return an assignment whose pickup is `metres`, and whose drop-off is `dropoff_metres`, north of the origin."""
    dropoff = {"dropoff_lat": offset_latitude(dropoff_metres), "dropoff_lng": LNG}
    return make_assigned_event(order_id, seconds, courier_id, metres, **dropoff, **fields)


def create_harness(predict=BOTH_TASKS, **options):
    return EngineHarness(predict=predict, **options)


def predict_deliveries(harness, events, watermark_ms=None):
    return harness.process_events(events, watermark_ms).predictions.get("delivery-etas", [])
