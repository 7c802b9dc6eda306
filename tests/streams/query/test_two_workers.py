"""Quotes on two real workers: their equality with promises, their routing, and their refusal when state is stale."""

import json
import runpy
import signal
import time
from pathlib import Path

import msgspec
import pytest

from curbcast.client import Client, OrderEvent, Ping, QueryError, QuotedEta
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.schemas.settings import MINUTE
from curbcast.streams.kafka.clients import fetch_cluster_metadata
from tests.harness.deployment import REPOSITORY_ROOT, Deployment, get_reader_processes, wait_until

EXAMPLE = runpy.run_path(str(Path(REPOSITORY_ROOT, "examples/dispatch_by_quotes.py")))
LAT, LNG = DEMO_SCENARIO.center
DROPOFF = {"dropoff_lat": LAT + 0.01, "dropoff_lng": LNG + 0.01}
# Courier `i` is `i` times 110 m north of the pickup point.
COURIER_IDS = [f"c{index}" for index in range(12)]


def get_now_ms():
    return int(time.time() * 1000)


def quote_all_couriers(client):
    """Return the ids of the quoted couriers, or the error's status. An answer must never be partial."""
    try:
        quotes = client.quote_order(LAT, LNG, nearest=200)
    except QueryError as error:
        return error.status
    return sorted(quote.courier_id for quote in quotes)


@pytest.fixture(scope="module")
def deployment(kafka, redis_url, tmp_path_factory):
    settings = {"models": str(DEMO_MODELS_DIRECTORY), "predict": "pickup-eta,delivery-eta,trip-eta"}
    with Deployment(kafka, redis_url, "test-quotes", tmp_path_factory.mktemp("quotes"), **settings) as deployment:
        deployment.create_topics()
        deployment.start_worker()
        deployment.start_worker()
        now_ms = get_now_ms()
        with Client(deployment.settings) as client:
            for index, courier_id in enumerate(COURIER_IDS):
                client.publish(Ping(courier_id, now_ms - 1000, LAT + index / 1000, LNG), wait=False)
                client.publish(OrderEvent("assigned", f"first-{courier_id}", now_ms, courier_id, LAT, LNG, **DROPOFF))
        wait_until(lambda: len(deployment.get_assigned_shards()), 2)
        deployment.wait_for_end_offsets()
        yield deployment


@pytest.fixture(scope="module")
def clients(deployment):
    """A client for each worker, in the order of `deployment.workers`."""
    addresses = {int(entry["worker"].rpartition("-")[2]): entry["api"] for entry in deployment.read_heartbeats()}
    first, second = (Client(deployment.settings, api=addresses[worker.process.pid]) for worker in deployment.workers)
    with first, second:
        for client in (first, second):
            wait_until(lambda client=client: quote_all_couriers(client), sorted(COURIER_IDS))
        yield first, second


def capture_outputs(deployment):
    """Return every topic's end offsets, the orders' and couriers' keys, and the workers' counters."""
    prefix = deployment.settings.topic("")
    topics = fetch_cluster_metadata(deployment.settings).topics
    return (
        deployment.fetch_end_offsets([name.removeprefix(prefix) for name in topics if name.startswith(prefix)]),
        sorted(map(json.dumps, deployment.read_online_values("order") + deployment.read_online_values("courier"))),
        {entry["worker"]: entry["counts"] for entry in deployment.read_heartbeats()},
        list(deployment.redis.scan_iter(deployment.settings.key("od:*"))),
    )


def wait_for_heartbeats(deployment):
    now_ms = get_now_ms()
    wait_until(lambda: all(entry["written_at"] > now_ms for entry in deployment.read_heartbeats()))


def test_any_worker_answers_for_any_courier_and_nothing_changes(deployment, clients):
    wait_for_heartbeats(deployment)
    outputs = capture_outputs(deployment)
    ts = get_now_ms()
    answers = [
        (
            client.quote_order(LAT, LNG, courier_ids=[*COURIER_IDS, "unknown"], ts=ts, **DROPOFF),
            client.quote_order(LAT, LNG, nearest=5, ts=ts),
            [client.explain_order(f"first-{courier_id}", "delivery-eta", ts=ts) for courier_id in COURIER_IDS],
            client.quote_trip(LAT, LNG, LAT + 0.02, LNG, ts=ts),
        )
        for client in clients
    ]
    assert answers[0] == answers[1]
    given_quotes, nearest_quotes, _, _ = answers[0]
    assert {quote.courier_id for quote in given_quotes} == {*COURIER_IDS, "unknown"}
    assert {quote.courier_id for quote in nearest_quotes} == set(COURIER_IDS[:5])
    assert given_quotes == sorted(given_quotes, key=lambda quote: quote.pickup.eta_s)
    wait_for_heartbeats(deployment)
    assert capture_outputs(deployment) == outputs


def test_quotes_equal_the_promises(deployment, clients):
    ts = get_now_ms()
    fields = DROPOFF | {"lat": LAT + 0.004, "lng": LNG, "pickup_by": ts + 15 * MINUTE, "deliver_by": ts + 30 * MINUTE}
    quotes = clients[0].quote_order(**fields, ts=ts, courier_ids=COURIER_IDS)
    clients[0].publish(OrderEvent("assigned", courier_id, ts, courier_id, **fields) for courier_id in COURIER_IDS)

    def read_promises(topic):
        return {eta["order_id"]: eta for eta in deployment.read_topic(topic) if eta["kind"] == "promise"}

    for stage in ("pickup", "delivery"):
        wait_until(lambda stage=stage: read_promises(f"{stage}-etas").keys() >= set(COURIER_IDS))
        promises = read_promises(f"{stage}-etas")
        for quote in quotes:
            expected = msgspec.structs.asdict(msgspec.convert(promises[quote.courier_id], QuotedEta))
            assert expected["late_probability"] is not None
            # ONNX Runtime's result depends slightly on the batch size, which can change the rounding.
            assert msgspec.structs.asdict(getattr(quote, stage)) == pytest.approx(expected, abs=0.11)
            assert getattr(quote, stage).late_probability == pytest.approx(expected["late_probability"], abs=0.002)


def test_example_assigns_the_cheapest_courier(clients):
    client = clients[1]
    client.publish(Ping("idle", get_now_ms(), LAT + 0.0005, LNG))
    wait_until(lambda: "idle" in quote_all_couriers(client))
    quote = EXAMPLE["dispatch_order"](client, "dispatched", lat=LAT, lng=LNG, **DROPOFF)
    assert quote.courier_id == "idle"
    wait_until(lambda: getattr(client.state.order("dispatched"), "courier_id", None), "idle")


def test_answer_is_whole_or_503_while_a_worker_is_behind_or_its_shards_move(deployment, clients):
    client = clients[0]
    expected_ids = quote_all_couriers(client)
    assert set(expected_ids) >= set(COURIER_IDS)
    statuses = set()

    def query_and_check():
        result = quote_all_couriers(client)
        assert result in (expected_ids, 503)
        statuses.add(503 if result == 503 else 200)
        return result

    (reader,) = get_reader_processes(deployment.workers[1])
    reader.suspend()
    try:
        wait_until(query_and_check, 503)
        with pytest.raises(QueryError, match="behind the input topics"):
            client.quote_order(LAT, LNG, nearest=1)
        assert client.quote_trip(LAT, LNG, LAT + 0.02, LNG).eta_s > 0
    finally:
        reader.resume()
    wait_until(query_and_check, expected_ids)

    statuses.clear()
    deployment.workers[1].process.send_signal(signal.SIGTERM)
    deadline_s = time.monotonic() + 60
    while query_and_check() == 503 or 503 not in statuses:
        assert time.monotonic() < deadline_s, statuses
    wait_until(lambda: len(deployment.get_assigned_shards()), 1)
