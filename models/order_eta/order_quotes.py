"""Quotes an order for candidate couriers: its promises, and the delay to each courier's other orders."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.scenarios import Scenario, ScenarioCollector, ScenarioOrder
from curbcast.features.eta.snapshots import DELIVERY_TASK, PICKUP_TASK, PROMISE
from curbcast.features.eta.triggers import LOAD_CHANGED, ORDER_PROMISED
from curbcast.features.fleet.courier_changes import apply_courier_assignment
from curbcast.features.fleet.order_lifecycle import copy_with_assignment
from curbcast.features.fleet.rows import Order
from curbcast.models.eta.quoted_etas import list_quoted_etas
from curbcast.models.order_eta.scenario_scorer import score_scenarios
from curbcast.models.order_eta.task import OrderEtaTask
from curbcast.models.task import DeployedModels
from curbcast.schemas.events import MAX_OPEN_ORDERS, OrderEvent
from curbcast.schemas.queries import MAX_CANDIDATE_ORDERS, OrderQuote, QuotedEta, build_invalid_query_error

# No real order has an empty id.
_UNASSIGNED_ORDER = Order("", 0)
# The new order is the last of its scenario.
_TRIGGERS_WITH_ORDER = ((ORDER_PROMISED, -1), (LOAD_CHANGED, -1))
_TRIGGERS_WITHOUT_ORDER = ((LOAD_CHANGED, None),)


class OrderQuoter:
    """`tasks` are the running order tasks by name, and must include the pickup's."""

    def __init__(
        self, context: ProcessingContext, collector: ScenarioCollector, tasks: Mapping[str, OrderEtaTask]
    ) -> None:
        self._fleet = context.fleet
        self._collector = collector
        self._tasks = tasks

    def quote_order(
        self, assignment: OrderEvent, courier_ids: Sequence[str], models: Mapping[str, DeployedModels]
    ) -> list[OrderQuote]:
        """Quote `assignment`, whose ids are ignored, for each of the owned `courier_ids` who can take another order.

        Raises `QueryError` if they hold more than `MAX_CANDIDATE_ORDERS` orders.
        """
        scenarios = self._build_scenarios(assignment, courier_ids)
        if not scenarios:
            return []
        requests = self._collector.collect_requests(scenarios, assignment.ts)
        delays_s: defaultdict[str, float] = defaultdict(float)
        promises = {
            task_name: _collect_promises_and_delays(quotes, delays_s)
            for task_name, quotes in score_scenarios(self._tasks, models, requests).items()
        }
        deliveries = promises.get(DELIVERY_TASK, {})
        return [
            OrderQuote(courier_id, pickup, deliveries.get(courier_id), round(delays_s[courier_id], 1))
            for courier_id, pickup in promises[PICKUP_TASK].items()
        ]

    def _build_scenarios(self, assignment: OrderEvent, courier_ids: Sequence[str]) -> list[Scenario]:
        """Return for each courier a scenario without the new order, if they have others, and then one with it."""
        fleet = self._fleet
        collector = self._collector
        now = assignment.ts
        new_order = copy_with_assignment(_UNASSIGNED_ORDER, assignment)
        scenarios = []
        order_count = 0
        for courier_id in courier_ids:
            open_orders = fleet.get_open_orders(courier_id)
            if len(open_orders) >= MAX_OPEN_ORDERS:
                continue
            order_count += len(open_orders)
            if order_count > MAX_CANDIDATE_ORDERS:
                raise build_invalid_query_error(
                    f"the candidates hold more than {MAX_CANDIDATE_ORDERS} unfinished orders, the limit; ask for fewer"
                )
            courier = apply_courier_assignment(fleet.couriers.get(courier_id), assignment, now)
            other_orders = [collector.attach_context(order, now) for order in open_orders]
            if other_orders:
                scenarios.append(Scenario(courier_id, courier, other_orders, _TRIGGERS_WITHOUT_ORDER))
            order = replace(new_order, courier_id=courier_id)
            orders = [*other_orders, ScenarioOrder(order, collector.capture_context(order, now))]
            scenarios.append(Scenario(courier_id, courier, orders, _TRIGGERS_WITH_ORDER))
        return scenarios


def _collect_promises_and_delays(quotes: EtaQuotes, delays_s: defaultdict[str, float]) -> dict[str, QuotedEta]:
    """Return the promises in `quotes` by courier, and add each other order's change of ETA to `delays_s`.

    An order that the new one displaces from the snapshot has only its first ETA, and adds nothing.
    """
    requests = quotes.requests
    promises = {}
    first_etas_s: dict[str, float] = {}
    for eta, kind, attributes in zip(
        list_quoted_etas(quotes), requests.rows["kind"].tolist(), requests.attributes, strict=True
    ):
        order_id, courier_id, *_ = attributes
        if kind == PROMISE:
            promises[courier_id] = eta
        else:
            delays_s[courier_id] += eta.eta_s - first_etas_s.setdefault(order_id, eta.eta_s)
    return promises
