"""Extra fields in quote requests."""

import json

import pytest

from curbcast.models.task import DeployedModels
from curbcast.schemas.queries import QueryError
from curbcast.streams.query.request_parser import RequestParser
from curbcast.streams.query_runner import QueryRunner
from tests.harness.engine_harness import EngineHarness
from tests.models.pickup.helpers import LAT, LNG, START_MS
from tests.schemas.helpers import write_features_file
from tests.streams.query.helpers import build_linear_model

ORDER = {"lat": LAT, "lng": LNG, "ts": START_MS, "courier_ids": ["c"]}
TRIP = {"origin_lat": LAT, "origin_lng": LNG, "dest_lat": LAT + 0.01, "dest_lng": LNG, "ts": START_MS}


@pytest.fixture
def harness(tmp_path):
    models = {name: DeployedModels(build_linear_model({"item_count": 10}, name)) for name in ("pickup-eta", "trip-eta")}
    return EngineHarness(list(models), models=models, features=write_features_file(tmp_path))


def quote_order(harness, **fields):
    query = RequestParser(harness.context.settings).parse_order_quote(json.dumps(ORDER | fields).encode())
    ((_, quote),) = QueryRunner(harness.engine).run_query(query, harness.models).quotes
    return quote.pickup.eta_s


def quote_trip(harness, **fields):
    query = RequestParser(harness.context.settings).parse_trip_quote(json.dumps(TRIP | fields).encode())
    return json.loads(QueryRunner(harness.engine).run_query(query, harness.models).body)["eta_s"]


@pytest.mark.parametrize("request_quote", [quote_order, quote_trip])
def test_model_gets_the_extra_field_of_a_quote(harness, request_quote):
    assert [request_quote(harness, item_count=value, vehicle_type="van") for value in (3, "7")] == [130, 170]
    assert request_quote(harness, item_count="many") == request_quote(harness)
    with pytest.raises(QueryError, match=r"unknown field 'item_cuont'.*item_count"):
        request_quote(harness, item_cuont=3)
