"""Workers on a state that Redis lost in whole or in part, or that was built with other settings."""

from confluent_kafka import TopicPartition

from curbcast.cli import main
from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.streams.kafka.clients import make_admin_client
from tests.harness.deployment import wait_until
from tests.harness.event_generator import HOUR, START_MS, generate_events

MINUTE = HOUR // 60
EVENTS = generate_events(3, 1500)


def make_assignment(order_id, ts):
    event = {"type": "assigned", "order_id": order_id, "courier_id": "c", "ts": ts, "lat": 52.5, "lng": 13.4}
    return "order-events", event | {"dropoff_lat": 52.51, "dropoff_lng": 13.4}


def make_ping(ts):
    return "courier-pings", {"courier_id": "c", "ts": ts, "lat": 52.56, "lng": 13.4}


def process_events(deployment, events):
    deployment.send_events(events)
    deployment.wait_for_end_offsets()


def delete_records(deployment, topic, end_offset):
    admin = make_admin_client(deployment.settings)
    [future] = admin.delete_records([TopicPartition(deployment.settings.topic(topic), 0, end_offset)]).values()
    future.result()


def read_promises(deployment, field="promise"):
    orders = deployment.read_online_values("order")
    return {order["order_id"]: order[field] and order[field]["eta_s"] for order in orders}


def read_published_ids(deployment):
    return [record["id"] for topic in PREDICTION_TOPICS for record in deployment.read_topic(topic)]


def run_command(deployment, *arguments):
    return main([*arguments, *deployment.build_cli_arguments()])


def assert_refused(worker, *expected_texts):
    assert worker.process.wait(120) == 1
    assert all(text in worker.read_log_tail(1) for text in expected_texts), worker.read_log_tail()


def test_rebuild_keeps_published_promises_and_publishes_only_new_predictions(deployment):
    worker = deployment.start_worker()
    # The ping arrives after the assignment that it precedes, so a replay would compute another promise.
    process_events(deployment, [make_assignment("first", START_MS + MINUTE)])
    process_events(deployment, [make_ping(START_MS)])
    process_events(deployment, [make_assignment("second", START_MS + 2 * MINUTE)])
    keys = deployment.redis.keys(deployment.settings.key("*"))
    older_state = {key: deployment.redis.dump(key) for key in keys}
    process_events(deployment, [make_assignment("third", START_MS + 4 * MINUTE)])
    process_events(deployment, [make_ping(START_MS + 3 * MINUTE), make_ping(START_MS + 5 * MINUTE)])
    promises = read_promises(deployment)
    delivery_promises = read_promises(deployment, "delivery_promise")
    assert len(set(promises.values())) == len(set(delivery_promises.values())) == 3
    published_ids = read_published_ids(deployment)

    # First a rollback to an older backup, then an empty Redis.
    for restored_state in (older_state, {}):
        with deployment.redis.pipeline() as transaction:
            transaction.delete(*deployment.redis.keys(deployment.settings.key("*")))
            for key, value in restored_state.items():
                transaction.restore(key, 0, value)
            transaction.execute()
        wait_until(lambda: read_promises(deployment), promises)
        wait_until(lambda: read_promises(deployment, "delivery_promise"), delivery_promises)
        assert read_published_ids(deployment) == published_ids

    worker.stop(60)
    delete_records(deployment, "pickup-etas", 1)
    retained_count = len(deployment.read_topic("pickup-etas"))
    assert run_command(deployment, "recover", "--rebuild") == 0
    deployment.send_events([make_assignment("late", START_MS + 5 * MINUTE)])
    deployment.start_worker()
    wait_until(lambda: len(read_promises(deployment)), 4)
    records = deployment.read_topic("pickup-etas")
    assert {record["ts"] for record in records[retained_count:]} == {START_MS + 5 * MINUTE}
    published_promises = [(record["order_id"], record["eta_s"]) for record in records if record["kind"] == "promise"]
    assert [order_id for order_id, _ in published_promises] == ["second", "third", "late"]
    assert read_promises(deployment) == dict(published_promises) | {"first": None}


def test_evicted_keys_are_rewritten_or_rebuilt_or_refused(deployment, capsys):
    def evict_keys(pattern):
        """Deleting the fences too makes the worker restore its state."""
        with deployment.redis.pipeline() as transaction:
            for key_pattern in (pattern, "state:fence:*"):
                keys = deployment.redis.keys(deployment.settings.key(key_pattern))
                transaction.delete(*keys)
            transaction.execute()

    def count_log_lines(text):
        return worker.read_log_tail(1000).count(text)

    worker = deployment.start_worker()
    process_events(deployment, EVENTS)
    promises = read_promises(deployment)
    for rebuild_count, pattern in enumerate(["state:city:orders", "state:1:tracks", "state:layout"], start=1):
        evict_keys(pattern)
        wait_until(lambda: count_log_lines("rebuilding the state from Kafka"), rebuild_count)
        wait_until(lambda: count_log_lines("serving shards"), rebuild_count + 1)
        deployment.assert_no_data_loss(EVENTS)
        assert read_promises(deployment) == promises
    deployment.wait_for_end_offsets()

    delete_records(deployment, "order-events", 1)
    evict_keys("o[rd]*:*")
    deployment.assert_no_data_loss(EVENTS)
    assert read_promises(deployment) == promises
    assert count_log_lines("rebuilding the state from Kafka") == 3

    evict_keys("state:city:rides")
    assert_refused(worker, "state:city:rides", "order-events no longer has", "curbcast recover")
    assert run_command(deployment, "doctor") == 1
    assert run_command(deployment, "recover") == 0
    assert "state:city:rides, so the state is deleted" in capsys.readouterr().out


def test_other_predict_is_refused_before_joining_and_after_a_gap(deployment, capsys):
    first_worker = deployment.start_worker()
    process_events(deployment, EVENTS)
    deployment.options["predict"] = "trip-eta"
    assert_refused(deployment.start_worker(), "`predict` is trip-eta", "stop all the workers")
    assert first_worker.read_log_tail(100).count("serving shards") == 1

    first_worker.stop(60)
    narrow_worker = deployment.start_worker()
    process_events(deployment, [make_assignment("missed", START_MS)])
    narrow_worker.stop(60)
    delete_records(deployment, "order-events", 1)
    del deployment.options["predict"]
    assert_refused(deployment.start_worker(), "pickup-eta lacks the events", "curbcast recover")
    assert run_command(deployment, "recover") == 0
    assert "pickup-eta can run again" in capsys.readouterr().out
    deployment.start_worker()
    process_events(deployment, [make_assignment("promised", START_MS)])
    assert "promised" in deployment.read_promise_ids()
