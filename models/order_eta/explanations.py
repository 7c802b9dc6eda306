"""Explains an order's current ETA by the Shapley values of groups of its inputs. docs/queries.md has the method."""

from collections.abc import Mapping, Sequence
from functools import partial
from http import HTTPStatus
from itertools import compress
from math import isnan, nan

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.counterfactuals import DISTANCE, OTHER_STOPS, POSITION_AGE, Counterfactuals
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.scenarios import Scenario, ScenarioCollector, ScenarioRequests
from curbcast.features.eta.snapshots import DELIVERY_TASK
from curbcast.features.eta.triggers import COURIER_MOVED, ORDER_PROMISED
from curbcast.features.fleet.rows import Order
from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.evaluation.shapley import compute_shapley_values
from curbcast.models.order_eta.input_groups import (
    PARKING,
    STORE_HISTORY,
    TRAFFIC,
    build_reference_row,
    list_group_columns,
)
from curbcast.models.order_eta.scenario_scorer import score_scenarios
from curbcast.models.order_eta.task import OrderEtaTask
from curbcast.models.task import DeployedModels
from curbcast.schemas.queries import Contribution, Explanation, FeatureValues, QueryError

# These are listed even if they contribute nothing.
_STANDARD_GROUPS = (DISTANCE, OTHER_STOPS, STORE_HISTORY, TRAFFIC, PARKING, POSITION_AGE)
# A user's own model need not accept a missing value in a column that always has one.
_MISSING_VALUES = (nan, 0.0)


class OrderExplainer:
    """`tasks` are the running order tasks, by name."""

    def __init__(
        self, context: ProcessingContext, collector: ScenarioCollector, tasks: Mapping[str, OrderEtaTask]
    ) -> None:
        self._fleet = context.fleet
        self._collector = collector
        self._tasks = tasks

    def explain_order(self, order: Order, task_name: str, ts: int, models: Mapping[str, DeployedModels]) -> Explanation:
        """Explain the ETA of `task_name` for `order`, which must have one, at `ts` or at its last event if later.

        Raises `QueryError` if the model fails on the reference inputs.
        """
        now = max(ts, order.assigned_at, order.arrived_at or 0, order.picked_up_at or 0)
        scenario = self._build_scenario(order, now)
        requests = self._collect_requests([scenario], now, task_name, [0])
        real_quotes = score_scenarios(self._tasks, models, requests)
        # Where the fallback serves the order, it also scores every counterfactual.
        models = {name: models[name] for name, quotes in real_quotes.items() if not quotes.rows["is_fallback"].item()}
        task = self._tasks[task_name]
        request = real_quotes[task_name].requests
        (model_id,) = real_quotes[task_name].model_ids
        inputs = task.build_features(request).x[0]
        counterfactuals = Counterfactuals(scenario, request)
        has_data = ~np.isnan(inputs) & (inputs != build_reference_row(task, nan))
        column_groups = [group for group, columns in list_group_columns(task).items() if has_data[columns].any()]
        groups = list(dict.fromkeys([*counterfactuals.groups, *column_groups]))

        def evaluate_coalitions(coalitions: Array) -> Array:
            # Many coalitions share one scenario, and differ only in their feature columns.
            real_flags, indexes = np.unique(coalitions[:, : len(counterfactuals.groups)], axis=0, return_inverse=True)
            scenarios = [counterfactuals.build_scenario(list(compress(groups, ~flags))) for flags in real_flags]
            requests = self._collect_requests(scenarios, now, task_name, indexes)
            for missing_value in _MISSING_VALUES:
                replace_columns = partial(_replace_columns, groups, coalitions, missing_value)
                quotes = score_scenarios(self._tasks, models, requests, replace_columns)
                if all(quotes[name].model_id == real_quotes[name].model_id for name in models):
                    etas_s: Array = quotes[task_name].rows["eta_s"]
                    return etas_s
            raise QueryError(HTTPStatus.UNPROCESSABLE_CONTENT, f"{model_id} fails on the reference inputs")

        base_s, eta_s, shares_s = compute_shapley_values(evaluate_coalitions, len(groups))
        # A float32's shortest text has no spurious digits.
        values = [None if isnan(value) else float(str(value)) for value in inputs]
        features: FeatureValues = dict(zip(task.feature_names, values, strict=True))
        features |= {name: text for name, (text,) in task.list_categories(request).items()}
        return Explanation(
            eta_s, features, _round_contributions(groups, shares_s, eta_s - base_s), base_s, now, model_id
        )

    def _build_scenario(self, order: Order, now: int) -> Scenario:
        """Return the real scenario, with `order` last. At the instant of the first assignment, it is the promise's."""
        other_orders = [
            self._collector.attach_context(other, now)
            for other in self._fleet.get_open_orders(order.courier_id)
            if other.order_id != order.order_id
        ]
        entry = self._collector.attach_context(order, now)
        trigger = (COURIER_MOVED, -1)
        if now == order.first_assigned_at and not order.picked_up_at:
            entry = entry._replace(fallback_eta_ms=0)
            trigger = (ORDER_PROMISED, -1)
        return Scenario(order.courier_id, self._fleet.couriers.get(order.courier_id), [*other_orders, entry], [trigger])

    def _collect_requests(
        self, scenarios: Sequence[Scenario], now: int, task_name: str, indexes: Sequence[int] | Array
    ) -> ScenarioRequests:
        """Return the requests that `task_name` needs for the last order of each of `scenarios[indexes]`."""
        key = scenarios[0].orders[-1].order.key

        def select_requests(requests: EtaRequests | None) -> EtaRequests | None:
            row_indexes = np.flatnonzero([other_key == key for other_key in requests.keys] if requests else [])
            return requests.select_rows(row_indexes[indexes]) if requests and len(row_indexes) else None

        pickups, deliveries = map(select_requests, self._collector.collect_requests(scenarios, now))
        if task_name != DELIVERY_TASK:
            return ScenarioRequests(pickups, None)
        if pickups:
            pickups["delivery_index"][:] = np.arange(len(pickups))
        return ScenarioRequests(pickups, deliveries)


def _replace_columns(
    groups: Sequence[str], coalitions: Array, missing_value: float, task: OrderEtaTask, features: EtaFeatureBatch
) -> None:
    """In each row of `features`, give the reference to the columns of the `groups` that its coalition lacks."""
    references = build_reference_row(task, missing_value)
    for group, columns in list_group_columns(task).items():
        if group in groups:
            cells = np.ix_(~coalitions[:, groups.index(group)], columns)
            features.x[cells] = np.where(np.isnan(features.x[cells]), nan, references[columns])


def _round_contributions(groups: Sequence[str], shares_s: Array, total_s: float) -> list[Contribution]:
    """Round `shares_s` as ETAs are. The largest takes the rounding errors, so they still add up to `total_s`."""
    rounded_s = shares_s.round(1)
    rounded_s[abs(rounded_s).argmax()] += total_s - rounded_s.sum()
    seconds_by_group = dict.fromkeys(_STANDARD_GROUPS, 0.0) | dict(zip(groups, rounded_s.tolist(), strict=True))
    # Adding zero turns -0.0 into 0.0.
    return [Contribution(group, round(seconds, 1) + 0.0) for group, seconds in seconds_by_group.items()]
