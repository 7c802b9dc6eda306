"""Leaderless partitions, lost log tails and unclean leader elections, on three Apache Kafka brokers."""

import json
from urllib.error import HTTPError
from urllib.request import urlopen

import polars as pl
import pytest

from curbcast.cli import main
from curbcast.local.process import find_free_port
from curbcast.schemas.settings import MINUTE
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from tests.harness.apache_kafka import KafkaCluster
from tests.harness.deployment import Deployment, wait_until
from tests.harness.event_generator import START_MS

ORDERS = "order-events"


@pytest.fixture(scope="module")
def cluster(java):
    with KafkaCluster() as cluster:
        yield cluster


@pytest.fixture
def deployment(cluster, redis_url, prefix, tmp_path):
    cluster.start()
    metrics = f"127.0.0.1:{find_free_port()}"
    with Deployment(cluster.address, redis_url, prefix, tmp_path, partitions=2, metrics=metrics) as deployment:
        yield deployment


def send_orders(deployment, name, count, partition=0, **fields):
    """Publish `count` assignments with `fields` to `partition`, each in its own record batch, and return their ids."""
    producer = deployment.make_producer(**{"batch.num.messages": 1, "enable.idempotence": True})
    order_ids = [f"{name}-{index}" for index in range(count)]
    for order_id in order_ids:
        event = {"type": "assigned", "order_id": order_id, "courier_id": order_id, "ts": START_MS, "lat": 1, "lng": 2}
        producer.produce(deployment.settings.topic(ORDERS), json.dumps(event | fields), partition=partition)
    assert producer.flush(60) == 0
    return set(order_ids)


def wait_for_orders(deployment, order_ids):
    wait_until(lambda: {order["order_id"] for order in deployment.read_online_values("order")}, order_ids)
    assert set(deployment.read_promise_ids()) == order_ids


def fetch_page(deployment, path):
    try:
        with urlopen(f"http://{deployment.settings.metrics}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def assert_partition_is_reported_as_stalled(deployment, partition):
    topic = deployment.settings.topic(ORDERS)
    wait_until(lambda: deployment.read_heartbeats()[0]["stalled_partitions"], [f"{topic}/{partition}"])
    status, text = fetch_page(deployment, "/readyz")
    assert status == 503 and f"{topic}/{partition}" in text
    _, metrics = fetch_page(deployment, "/metrics")
    assert f'curbcast_stalled_partition{{partition="{partition}",topic="{topic}"}} 1.0' in metrics


def test_leaderless_partition_is_named_and_read_later_despite_its_lost_tail(cluster, deployment):
    broker = cluster.brokers[2]
    deployment.create_assigned_topic(ORDERS, [[1], [2]])
    deployment.create_topics()
    stalled_order_ids = send_orders(deployment, "stalled", 10, partition=1)
    broker.stop()

    worker = deployment.start_worker()
    order_ids = send_orders(deployment, "first", 3)
    wait_for_orders(deployment, order_ids)
    assert_partition_is_reported_as_stalled(deployment, 1)
    broker.start()
    order_ids |= stalled_order_ids
    wait_for_orders(deployment, order_ids)
    wait_until(lambda: fetch_page(deployment, "/readyz"), (200, "ok\n"))

    broker.kill()
    order_ids |= send_orders(deployment, "second", 3)
    wait_for_orders(deployment, order_ids)
    assert_partition_is_reported_as_stalled(deployment, 1)
    broker.truncate_log(deployment.settings.topic(ORDERS), partition=1, offset=4)
    broker.start()
    order_ids |= send_orders(deployment, "new", 15, partition=1)
    wait_for_orders(deployment, order_ids)
    assert "before offset 10. Reading resumes at offset 4" in worker.log_path.read_text()
    wait_until(lambda: deployment.read_heartbeats()[0]["counts"].get("log truncations", 0) > 0)


def test_unclean_election_while_worker_is_stopped_is_reported_by_recover(cluster, deployment, capsys):
    deployment.create_assigned_topic(ORDERS, [[2, 3]], {"unclean.leader.election.enable": "true"})
    deployment.create_topics()
    worker = deployment.start_worker()
    order_ids = send_orders(deployment, "replicated", 5)
    cluster.brokers[3].stop()
    order_ids |= send_orders(deployment, "lost", 10)
    wait_for_orders(deployment, order_ids)
    worker.stop(60)
    cluster.brokers[2].stop()
    cluster.brokers[3].start()
    order_ids |= send_orders(deployment, "new", 15)

    assert main(["recover", *deployment.build_cli_arguments()]) == 0
    assert f"{ORDERS} partition 0 was truncated" in capsys.readouterr().out
    assert main(["recover", *deployment.build_cli_arguments()]) == 0
    assert "nothing to do" in capsys.readouterr().out
    deployment.start_worker()
    wait_for_orders(deployment, order_ids)


def test_erasure_does_not_cover_new_records_at_truncated_offsets(cluster, deployment, tmp_path):
    broker = cluster.brokers[2]
    deployment.create_assigned_topic(ORDERS, [[2]])
    deployment.create_topics()
    send_orders(deployment, "erased", 6, courier_id="c", ts=get_wall_clock_ms() + 9 * MINUTE)
    assert main(["erase", "c", *deployment.build_cli_arguments()]) == 0
    broker.stop()
    broker.truncate_log(deployment.settings.topic(ORDERS), 0, 2)
    cluster.start()
    order_ids = send_orders(deployment, "new", 3, courier_id="c", ts=get_wall_clock_ms())
    assert list(deployment.fetch_end_offsets([ORDERS]).values()) == [5]

    deployment.start_worker()
    wait_for_orders(deployment, order_ids)
    assert main(["export", "--out", str(tmp_path / "export"), *deployment.build_cli_arguments()]) == 0
    assert set(pl.read_parquet(tmp_path / "export/orders/*.parquet")["order_id"]) == order_ids


def test_acknowledged_outputs_are_sent_again_after_truncation(cluster, deployment):
    deployment.create_assigned_topic("pickup-etas", [[2]])
    deployment.create_assigned_topic(ORDERS, [[1]])
    deployment.create_topics()
    deployment.start_worker()
    order_ids = send_orders(deployment, "retained", 3)
    wait_for_orders(deployment, order_ids)
    end_offsets = deployment.fetch_end_offsets(["pickup-etas"])
    order_ids |= send_orders(deployment, "lost", 5)
    wait_for_orders(deployment, order_ids)
    published_etas = deployment.read_topic("pickup-etas")

    cluster.brokers[2].stop()
    ((key, offset),) = end_offsets.items()
    cluster.truncate_log(*key, offset)
    cluster.start()
    wait_until(lambda: "pickup-etas lacked 5 record(s)" in deployment.workers[0].read_log_tail(200))
    assert deployment.read_topic("pickup-etas") == published_etas
