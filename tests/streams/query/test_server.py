"""The query API's guards, limits and routing, on real workers."""

import asyncio
import json
import time
from collections import Counter

import aiohttp
import jsonschema
import pytest
import urllib3

from curbcast.client import Client, QueryError
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.queries import MAX_BODY_BYTES, MAX_CANDIDATES, MAX_QUEUED_QUERIES
from curbcast.schemas.settings import HOUR, Settings
from curbcast.streams.query.metrics import QueryMetrics
from curbcast.streams.query.server import QueryServer
from tests.harness.deployment import Deployment, wait_until

TOKEN = "0123456789abcdef"
LAT, LNG = DEMO_SCENARIO.center
TRIP = {"origin_lat": LAT, "origin_lng": LNG, "dest_lat": LAT + 0.02, "dest_lng": LNG + 0.01}
ORDER = {"lat": LAT, "lng": LNG, "nearest": 3}


def get_now_ms():
    return int(time.time() * 1000)


def get_worker_address(deployment, name):
    return deployment.read_heartbeats()[0][name]


def send_request(deployment, path, body=None, method=None, **headers):
    """Return the response to `body`, which is JSON unless it is bytes, or to a GET without one."""
    if isinstance(body, dict):
        body = json.dumps(body)
    url = f"http://{get_worker_address(deployment, 'api')}{path}"
    headers = {"authorization": f"Bearer {TOKEN}"} | headers
    return urllib3.request(method or ("GET" if body is None else "POST"), url, body=body, headers=headers, retries=0)


@pytest.fixture(scope="module")
def deployment(kafka, redis_url, tmp_path_factory):
    settings = {"models": str(DEMO_MODELS_DIRECTORY), "predict": "pickup-eta,trip-eta", "metrics": "127.0.0.1:0"}
    directory = tmp_path_factory.mktemp("queries")
    (directory / "features.toml").write_text('[fields.orders]\nitem_count = "number"\nvehicle_type = "category"\n')
    settings["features"] = str(directory / "features.toml")
    with Deployment(kafka, redis_url, "test-queries", directory, api_token=TOKEN, **settings) as deployment:
        deployment.start_worker()
        deployment.wait_for_queries()
        yield deployment


def test_trip_quote_equals_the_published_eta_and_is_not_demand(deployment):
    ts = get_now_ms()
    with Client(deployment.settings) as client:
        quote = client.quote_trip(**TRIP, ts=ts, route_eta_s=400)
    deployment.send_events([("ride-requests", TRIP | {"request_id": "r1", "ts": ts, "route_eta_s": 400})])
    wait_until(lambda: len(deployment.read_topic("trip-etas")), 1)
    (eta,) = deployment.read_topic("trip-etas")
    assert quote.model != "fallback"
    assert (quote.eta_s, quote.low_s, quote.high_s, quote.model) == (
        eta["eta_s"],
        eta["low_s"],
        eta["high_s"],
        eta["model"],
    )
    wait_until(lambda: sum(deployment.read_online_state([])["od"].values()), 1)


@pytest.mark.parametrize(
    ("path", "body", "status", "detail"),
    [
        ("/v1/quotes/trip", b"{", 422, "JSON object"),
        ("/v1/quotes/trip", b"[]", 422, "JSON object"),
        ("/v1/quotes/trip", b'{"a": "\xff"}', 422, "JSON object"),
        ("/v1/quotes/trip", b'{"a":' + b"[" * 5000 + b"]" * 5000 + b"}", 422, "nested deeper"),
        ("/v1/quotes/trip", b" " * (MAX_BODY_BYTES + 1), 413, "the limit"),
        ("/v1/quotes/trip", [b" " * 1000] * 70, 413, "the limit"),
        ("/v1/quotes/trip", TRIP | {"dest_lat": 91}, 422, "dest_lat"),
        ("/v1/quotes/trip", TRIP | {"route_eta": 5}, 422, "unknown field 'route_eta'"),
        ("/v1/quotes/trip", TRIP | {"ts": get_now_ms() + 5 * HOUR}, 422, "max_future"),
        ("/v1/quotes/trip", TRIP | {"ts": "soon"}, 422, "`ts`"),
        ("/v1/quotes/trip", {"origin_zone": "a", "dest_zone": "b"}, 422, "origin_lat"),
        ("/v1/quotes/order", {"lat": LAT, "lng": LNG}, 422, "either"),
        ("/v1/quotes/order", {"lat": LAT, "nearest": 1}, 422, "`lng`"),
        ("/v1/quotes/order", ORDER | {"courier_ids": ["c1"]}, 422, "either"),
        ("/v1/quotes/order", ORDER | {"nearest": MAX_CANDIDATES + 1}, 422, "`nearest`"),
        ("/v1/quotes/order", ORDER | {"courier_lat": LAT, "courier_lng": LNG}, 422, "exactly one"),
        ("/v1/quotes/order", {"lat": LAT, "lng": LNG, "courier_ids": list(range(201))}, 422, "1 to 200 ids"),
        ("/v1/quotes/order", {"lat": LAT, "lng": LNG, "courier_ids": [None]}, 422, "`courier_ids`"),
        ("/v1/explanations", None, 422, "`order_id`"),
        ("/v1/features?view=none", None, 404, "none"),
        ("/v1/quotes/trip", None, 405, "POST"),
        ("/v2", None, 404, "openapi"),
        ("/internal/query", b"\x01", 422, "not a query"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_request_gets_its_reason(deployment, path, body, status, detail):
    response = send_request(deployment, path, body)
    assert response.status == status
    assert detail in response.json()["detail"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"authorization": "Bearer wrong"}, 401),
        ({"authorization": "Bearer é"}, 401),
        ({"host": "other.example"}, 403),
        ({"origin": "http://other.example"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"curbcast-prefix": "other"}, 421),
    ],
)
def test_foreign_request_is_refused(deployment, headers, status):
    for path in ("/v1/quotes/trip", "/internal/query"):
        assert send_request(deployment, path, TRIP, **headers).status == status


def test_listening_beyond_loopback_needs_a_token():
    with pytest.raises(CurbcastError, match="CURBCAST_API_TOKEN"):
        QueryServer(Settings(api="0.0.0.0:0"), QueryMetrics())


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/quotes/trip", TRIP),
        ("/v1/quotes/order", {"lat": LAT, "lng": LNG, "courier_ids": ["c1"], "item_count": 2, "vehicle_type": "car"}),
    ],
)
def test_requests_and_responses_match_the_openapi_description(deployment, path, body):
    description = send_request(deployment, "/openapi.json", authorization="").json()
    assert len(description["paths"]) == 4
    operation = description["paths"][path]["post"]
    response = send_request(deployment, path, body)
    for value, part in ((body, operation["requestBody"]), (response.json(), operation["responses"]["200"])):
        schema = part["content"]["application/json"]["schema"] | {"components": description["components"]}
        jsonschema.validate(value, schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"eta_s": 1}, schema)


def test_flood_is_limited_and_the_stream_goes_on(deployment):
    url = f"http://{get_worker_address(deployment, 'api')}/v1/quotes/trip"
    assignment = {"type": "assigned", "order_id": "o1", "courier_id": "c1", "ts": get_now_ms(), "lat": LAT, "lng": LNG}
    statuses = Counter()

    def wait_for_promise():
        wait_until(lambda: statuses[429] > 0, timeout_s=30)
        deployment.send_events([("order-events", assignment)])
        wait_until(lambda: bool(deployment.read_topic("pickup-etas")), timeout_s=30)

    async def send_flood():
        promise = asyncio.create_task(asyncio.to_thread(wait_for_promise))
        headers = {"authorization": f"Bearer {TOKEN}"}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:

            async def send_queries():
                while not promise.done():
                    async with session.post(url, json=TRIP) as response:
                        statuses[response.status] += 1
                        await response.read()

            await asyncio.gather(promise, *(send_queries() for _ in range(3 * MAX_QUEUED_QUERIES)))

    asyncio.run(send_flood())
    assert statuses[200]
    assert set(statuses) <= {200, 429, 503}
    metrics = urllib3.request("GET", f"http://{get_worker_address(deployment, 'metrics')}/metrics").data.decode()
    assert f'curbcast_queries_total{{path="/v1/quotes/trip",status="429"}} {statuses[429]}.0' in metrics


def test_client_does_not_use_the_worker_of_another_prefix(deployment):
    address = get_worker_address(deployment, "api")
    with Client(deployment.settings, prefix="other", api=address) as client, pytest.raises(QueryError) as error:
        client.quote_trip(**TRIP)
    assert error.value.status == 503
    assert address in str(error.value)
