"""Scores the requests of scenarios as the engine scores real ones: pickups first, since they bound the deliveries."""

from collections.abc import Callable, Mapping

from curbcast.features.eta.delivery_bounds import bound_delivery_requests
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.scenarios import ScenarioRequests
from curbcast.features.eta.snapshots import DELIVERY_TASK, PICKUP_TASK
from curbcast.models.eta.feature_batch import EtaFeatureBatch
from curbcast.models.order_eta.task import OrderEtaTask
from curbcast.models.task import DeployedModels


def score_scenarios(
    tasks: Mapping[str, OrderEtaTask],
    models: Mapping[str, DeployedModels],
    requests: ScenarioRequests,
    edit_features: Callable[[OrderEtaTask, EtaFeatureBatch], None] = lambda *_: None,
) -> dict[str, EtaQuotes]:
    """Return the quotes for `requests` by task name. A task without `models` uses its fallback. No state changes.

    `edit_features` may change each task's features before they are scored.
    """
    quotes_by_task: dict[str, EtaQuotes] = {}
    for task_name, task_requests in ((PICKUP_TASK, requests.pickups), (DELIVERY_TASK, requests.deliveries)):
        if task_requests is None:
            continue
        if PICKUP_TASK in quotes_by_task:
            bound_delivery_requests(quotes_by_task[PICKUP_TASK], task_requests.rows)
        task = tasks[task_name]
        features = task.build_features(task_requests)
        edit_features(task, features)
        quotes_by_task[task_name] = task.compute_quotes(
            task_requests, models.get(task_name, DeployedModels()), features
        )
    return quotes_by_task
