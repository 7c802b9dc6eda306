from functools import cache
from statistics import mean

import pytest

from curbcast.models.delivery.options import Options
from curbcast.models.task import DeployedModels
from curbcast.schemas.events import OrderEvent
from curbcast.schemas.settings import DAY
from curbcast.simulator.scenario import DEFAULT_START_MS, Scenario
from curbcast.simulator.simulation import simulate_events
from tests.models.delivery.helpers import TASK_NAME, create_harness, predict_deliveries
from tests.models.training.helpers import train_and_load_model


@cache
def simulate_orders(day_index):
    scenario = Scenario(start=DEFAULT_START_MS + day_index * DAY, couriers=30, ping_s=0, rides_per_day=1)
    return [event for event in simulate_events(scenario) if isinstance(event, OrderEvent)]


def compute_next_day_maes_s(model):
    """Return the MAE of the promises and of the updates."""
    events = simulate_orders(1)
    delivery_times = {event.order_id: event.ts for event in events if event.type == "delivered"}
    etas = predict_deliveries(create_harness(models={TASK_NAME: DeployedModels(model)}), events)
    assert {eta.model for eta in etas} == {model.model_id if model else "fallback"}
    errors_s = {"promise": [], "update": []}
    for eta in etas:
        if eta.order_id in delivery_times:
            errors_s[eta.kind].append(abs(eta.eta_s - (delivery_times[eta.order_id] - eta.ts) / 1000))
    return mean(errors_s["promise"]), mean(errors_s["update"])


@pytest.mark.parametrize(("variant", "max_ratio"), [("blend", 0.95), ("mstn4pat", 1.25)])
def test_model_serves_next_day(variant, max_ratio):
    options = Options(epochs=8, width=16, blocks=1)
    model, _ = train_and_load_model(TASK_NAME, simulate_orders(0), variant=variant, options=options)
    for model_mae_s, fallback_mae_s in zip(compute_next_day_maes_s(model), compute_next_day_maes_s(None), strict=True):
        assert model_mae_s < max_ratio * fallback_mae_s
