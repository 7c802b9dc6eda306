"""Builders of order events and pings, and shortcuts for running `pickup-eta` on them."""

from curbcast.features.eta.pickup_features import FEATURE_NAMES, build_feature_matrix
from curbcast.features.eta.prediction_ids import list_prediction_ids
from curbcast.features.eta.snapshots import PROMISE
from curbcast.features.geo import METERS_PER_DEGREE
from curbcast.models.task import DeployedModels
from curbcast.schemas.events import OrderEvent, Ping
from tests.harness.engine_harness import EngineHarness

TASK_NAME = "pickup-eta"
# Monday 3 June 2024, 08:00 UTC.
START_MS = 1_717_401_600_000
LAT = 52.5
LNG = 13.4


def to_timestamp_ms(seconds):
    return START_MS + round(seconds * 1000)


def offset_latitude(metres):
    return LAT + metres / METERS_PER_DEGREE


def make_assigned_event(order_id, seconds, courier_id="c", metres=0, **fields):
    """Return an assignment `seconds` after the start, with a pickup `metres` north of (`LAT`, `LNG`)."""
    lat = offset_latitude(metres)
    return OrderEvent("assigned", order_id, to_timestamp_ms(seconds), courier_id, lat, LNG, **fields)


def make_outcome_event(outcome, order_id, seconds):
    return OrderEvent(outcome, order_id, to_timestamp_ms(seconds))


def make_ping(seconds, metres, courier_id="c"):
    return Ping(courier_id, to_timestamp_ms(seconds), offset_latitude(metres), LNG)


def create_harness(model=None, predict=TASK_NAME, **options):
    """Return an `EngineHarness` that runs only this task, with `model` active. None means the fallback."""
    return EngineHarness([TASK_NAME], models={TASK_NAME: DeployedModels(model)}, predict=predict, **options)


def predict_etas(harness, events):
    return harness.process_events(events).predictions.get("pickup-etas", [])


def collect_requests(harness, events):
    """Process `events`, and return each of their requests as an `EtaRequests` of one row."""
    scoring_events = harness.process_events(events).scoring_events.get(TASK_NAME, [])
    return [batch.requests.select_rows([index]) for batch in scoring_events for index in range(len(batch.requests))]


def get_prediction_id(request):
    return list_prediction_ids(request)[0]


def select_promises(requests):
    return [request for request in requests if request.rows["kind"] == PROMISE]


def compute_features_by_name(request):
    return dict(zip(FEATURE_NAMES, build_feature_matrix(request)[0].tolist(), strict=True))
