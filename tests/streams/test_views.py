"""Views that are added to a running deployment, queried, erased and removed, on a real broker and Redis."""

import json

import pytest
from confluent_kafka import TopicPartition

from curbcast.cli import main
from curbcast.client import Client
from curbcast.schemas.queries import QueryError
from curbcast.schemas.settings import MINUTE
from curbcast.streams.kafka.clients import make_admin_client
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from tests.harness.deployment import Deployment, wait_until

VIEWS = """
[views.store]
source = "orders"
event = "picked_up"
key = "place_id"
aggregations = [
  { name = "count", function = "count", window = "1h" },
  { name = "wait", function = "mean", field = "duration_s", window = "1h" },
]

[views.courier]
source = "pings"
key = "courier_id"
aggregations = [{ name = "count", function = "count", window = "1h" }]

[views.city]
source = "pings"
aggregations = [{ name = "count", function = "count", window = "1h" }]

[views.requests]
source = "trips"
aggregations = [{ name = "count", function = "count", window = "1h" }]
"""
COURIER_IDS = [f"courier-{index}" for index in range(6)]


def build_events(ts):
    """Return, for each courier, a ping and an order that is picked up after 30 s."""
    events = []
    for courier_id in COURIER_IDS:
        point = {"courier_id": courier_id, "ts": ts, "lat": 52.5, "lng": 13.4}
        order_id = f"{ts}-{len(events)}"
        events.append(("courier-pings", point))
        events.append(("order-events", point | {"type": "assigned", "order_id": order_id, "place_id": "p1"}))
        events.append(("order-events", {"type": "picked_up", "order_id": order_id, "ts": ts + 30_000}))
    return events


def read_view(deployment, name):
    deployment.check_workers()
    fields = deployment.redis.hgetall(deployment.settings.key(f"features:{name}"))
    return {key.decode(): json.loads(value) for key, value in fields.items()}


def stop_workers(deployment):
    for worker in deployment.workers:
        worker.stop(60)


def test_added_views_fill_from_kafka_and_survive_an_erasure_without_the_file(apache_kafka, redis_url, prefix, tmp_path):
    with Deployment(apache_kafka, redis_url, prefix, tmp_path, partitions=2, predict="pickup-eta") as deployment:
        deployment.create_topics()
        deployment.start_worker()
        start_ms = get_wall_clock_ms() - 10 * MINUTE
        request = {"request_id": "r", "ts": start_ms, "origin_zone": "a", "dest_zone": "b"}
        deployment.send_events([("ride-requests", request), *build_events(start_ms)])
        deployment.send_events(build_events(start_ms + MINUTE) * 2, key_strategy="random")
        wait_until(
            lambda: {courier["ts"] for courier in deployment.read_online_values("courier")},
            {start_ms + MINUTE},
        )
        deployment.wait_for_end_offsets()
        stop_workers(deployment)
        ends = deployment.fetch_end_offsets(["ride-requests"])
        admin = make_admin_client(deployment.settings)
        for future in admin.delete_records([TopicPartition(*key, offset) for key, offset in ends.items()]).values():
            future.result()

        path = tmp_path / "features.toml"
        path.write_text(VIEWS)
        deployment.options["features"] = path
        deployment.send_events(build_events(start_ms + 2 * MINUTE))
        deployment.start_worker()
        deployment.start_worker()
        expected_couriers = {courier_id: {"count": 3} for courier_id in COURIER_IDS}
        expected_store = {"count": 18, "wait": 30}
        wait_until(
            lambda: [beat["filling_features"] for beat in deployment.read_heartbeats()], [["requests.count"]] * 2
        )
        wait_until(lambda: read_view(deployment, "store"), {"p1": expected_store})
        wait_until(lambda: read_view(deployment, "courier"), expected_couriers)
        wait_until(lambda: read_view(deployment, "city"), {"*": {"count": 18}})
        deployment.wait_for_queries()
        with Client(deployment.settings, api="off") as client:
            assert client.get_features("store", "p1") == expected_store
            assert client.get_features("store", "p1", ts=start_ms - 5 * MINUTE) == {"count": 0, "wait": None}
            assert {key: client.get_features("courier", key) for key in COURIER_IDS} == expected_couriers
            for view, key, status in (("store", None, 422), ("city", "p1", 422), ("unknown", None, 404)):
                with pytest.raises(QueryError) as error:
                    client.get_features(view, key)
                assert error.value.status == status
        promise_ids = [record["id"] for record in deployment.read_topic("pickup-etas") if record["kind"] == "promise"]
        assert len(promise_ids) == len(set(promise_ids)) == 18

        stop_workers(deployment)
        del deployment.options["features"]
        row_count = deployment.redis.hlen(deployment.settings.key("state:city:view-cells"))
        assert main(["erase", COURIER_IDS[0], *deployment.build_cli_arguments()]) == 0
        assert read_view(deployment, "courier").keys() == set(COURIER_IDS[1:])
        assert deployment.redis.hlen(deployment.settings.key("state:city:view-cells")) == row_count > 0

        deployment.start_worker()
        patterns = [deployment.settings.key(pattern) for pattern in ("features:*", "state:*:view-*")]
        wait_until(lambda: [key for pattern in patterns for key in deployment.redis.keys(pattern)], [])
