"""Answers queries from an engine's state, with the features and models that its predictions use. It changes nothing."""

from collections.abc import Mapping
from http import HTTPStatus

import msgspec

from curbcast.features.eta.snapshots import PICKUP_TASK
from curbcast.features.eta.trip_operator import TASK_NAME as TRIP_TASK
from curbcast.features.eta.trip_operator import TripEtaOperator
from curbcast.features.views.accumulators import is_keyed_view
from curbcast.features.views.categories import CITY_KEY
from curbcast.models.eta.quoted_etas import list_quoted_etas
from curbcast.models.eta.task import EtaTask
from curbcast.models.order_eta.explanations import OrderExplainer
from curbcast.models.order_eta.order_quotes import OrderQuoter
from curbcast.models.order_eta.task import OrderEtaTask
from curbcast.models.task import DeployedModels
from curbcast.schemas.queries import (
    ExplanationQuery,
    FeatureQuery,
    OrderQuoteQuery,
    Query,
    QueryError,
    QueryResult,
    TripQuoteQuery,
    build_invalid_query_error,
)
from curbcast.streams.engine import Engine


class QueryRunner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._ownership = engine.context.ownership
        self._order_tasks = {name: task for name, task in engine.tasks.items() if isinstance(task, OrderEtaTask)}

    def run_query(self, query: Query, models: Mapping[str, DeployedModels]) -> QueryResult:
        """Return this worker's part of the answer to `query`. Call it between batches. Raises `QueryError`."""
        models = self._engine.deploy_models(models)
        if isinstance(query, TripQuoteQuery):
            return self._quote_trip(query, models)
        if isinstance(query, OrderQuoteQuery):
            return self._quote_order(query, models)
        if isinstance(query, ExplanationQuery):
            return self._explain_order(query, models)
        return self._read_view(query)

    def _read_view(self, query: FeatureQuery) -> QueryResult:
        context = self._engine.context
        view = next((view for view in context.definitions.views if view.name == query.view), None)
        if view is None:
            raise QueryError(HTTPStatus.NOT_FOUND, f"no view is named {query.view!r}")
        if view.selection.key is None and query.key != CITY_KEY:
            raise build_invalid_query_error(f"the view {view.name!r} covers the whole city, so it takes no `key`")
        if view.selection.key is not None and query.key == CITY_KEY:
            raise build_invalid_query_error(f"the view {view.name!r} needs a `key`, which is a `{view.selection.key}`")
        # As in the engine, a deployment without views does not compile their kernels.
        from curbcast.features.views.view_operator import ViewOperator

        required_shards = frozenset([self._ownership.get_shard(query.key)] if is_keyed_view(view) else [])
        body = None
        if required_shards <= self._ownership.shards:
            reader = context.get_operator(ViewOperator).values_readers[view.name]
            (values,), _ = reader.read_values([query.key], query.ts, includes_all_events=False)
            body = msgspec.json.encode(values)
        return QueryResult(self._ownership.shards, required_shards, body=body)

    def _quote_trip(self, query: TripQuoteQuery, models: Mapping[str, DeployedModels]) -> QueryResult:
        task = self._get_task(TRIP_TASK)
        requests = self._engine.context.get_operator(TripEtaOperator).build_quote_request(query.request)
        if not requests:
            raise build_invalid_query_error("a trip quote needs `origin_lat`, `origin_lng`, `dest_lat` and `dest_lng`")
        (eta,) = list_quoted_etas(task.compute_quotes(requests, models.get(TRIP_TASK) or DeployedModels()))
        return QueryResult(self._ownership.shards, body=msgspec.json.encode(eta))

    def _quote_order(self, query: OrderQuoteQuery, models: Mapping[str, DeployedModels]) -> QueryResult:
        operator = self._get_order_task(PICKUP_TASK).request_operator
        ownership = self._ownership
        assignment = query.assignment
        if query.nearest:
            required_shards = frozenset(range(ownership.shard_count))
            distances_m = operator.find_nearest_couriers(assignment, query.nearest)
        else:
            shards = {courier_id: ownership.get_shard(courier_id) for courier_id in query.courier_ids or ()}
            required_shards = frozenset(shards.values())
            distances_m = {courier_id: 0.0 for courier_id, shard in shards.items() if shard in ownership.shards}
        quoter = OrderQuoter(self._engine.context, operator.scenario_collector, self._order_tasks)
        quotes = quoter.quote_order(assignment, list(distances_m), models)
        return QueryResult(
            ownership.shards, required_shards, [(distances_m[quote.courier_id], quote) for quote in quotes]
        )

    def _explain_order(self, query: ExplanationQuery, models: Mapping[str, DeployedModels]) -> QueryResult:
        operator = self._get_order_task(query.task_name).request_operator
        order = self._engine.context.fleet.orders.get(query.order_id)
        if order is None or not order.courier_id:
            raise QueryError(HTTPStatus.NOT_FOUND, f"no order has the id {query.order_id!r}")
        if not order.is_open or (query.task_name == PICKUP_TASK and order.picked_up_at):
            raise QueryError(HTTPStatus.NOT_FOUND, f"the order's status is {order.status}, so it has no such ETA")
        if query.task_name != PICKUP_TASK and order.dropoff_lat is None:
            raise QueryError(HTTPStatus.NOT_FOUND, "the order has no drop-off point, so it has no delivery ETA")
        shard = self._ownership.get_shard(order.courier_id)
        body = None
        if shard in self._ownership.shards:
            explainer = OrderExplainer(self._engine.context, operator.scenario_collector, self._order_tasks)
            body = msgspec.json.encode(explainer.explain_order(order, query.task_name, query.ts, models))
        return QueryResult(self._ownership.shards, frozenset({shard}), body=body)

    def _get_task(self, name: str) -> EtaTask:
        task = self._engine.tasks.get(name)
        if not isinstance(task, EtaTask):
            raise QueryError(HTTPStatus.NOT_FOUND, f"{name!r} is not an ETA model that the setting `predict` includes")
        return task

    def _get_order_task(self, name: str) -> OrderEtaTask:
        task = self._get_task(name)
        if not isinstance(task, OrderEtaTask):
            raise build_invalid_query_error(f"{name!r} does not predict an order's ETA")
        return task
