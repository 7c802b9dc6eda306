"""Injects seeded faults into workers, Redis and Apache Kafka, and compares the outputs with a fault-free run's."""

import argparse
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from confluent_kafka.admin import NewPartitions

from benchmarks.environment import ASSIGNMENT_LOG_MESSAGE
from curbcast.features.fleet.rows import format_prediction_id
from curbcast.local.process import ChildProcess
from curbcast.local.redis_server import RedisServer
from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.operations.erasure import erase_couriers
from curbcast.schemas.events import ORDERS_TOPIC, PINGS_TOPIC, RIDES_TOPIC
from curbcast.streams.kafka.clients import KafkaUnavailable, make_admin_client
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from tests.harness.apache_kafka import KafkaCluster
from tests.harness.deployment import ERASED_ORDER_PREFIX, Deployment, get_reader_processes, wait_until
from tests.harness.edge_case_generator import insert_edge_cases
from tests.harness.event_generator import START_MS, generate_events
from tests.harness.fault_injection import CRASH_POINTS
from tests.harness.live_scenario import LIVE_SETTINGS, LiveScenario
from tests.harness.redis_failover import start_replica, stop_replication, switch_address
from tests.harness.reference_model import diff_states, find_backfilled_order_ids, ignore_backfilled_keys

MAX_WORKERS = 3
ERASED_COURIER_PREFIX = "erased-courier-"
KEY_STRATEGIES = ("ideal", "random", "none")
# The order topic has one replica of each partition, on these brokers, so that either one's failure leaves no leader.
ORDER_BROKER_IDS = (2, 3)
EDGE_CASE_GROUP_COUNT = 20
# The faults of the live phase, in turn. Each publishes its events first, so their Kafka timestamps are current.
LIVE_FAULT_NAMES = (
    "kill_worker",
    "restart_redis_empty",
    "restore_stale_redis_snapshot",
    "terminate_worker",
    "kill_reader",
    "fail_over_redis",
    "suspend_worker",
)
FAULTS_PER_LIVE_FAULT = 7
MIN_LIVE_FAULT_COUNT = 2


@dataclass
class ChunkPublisher:
    """Publishes the `events` that accompany one fault."""

    deployment: Deployment
    events: Sequence[object]
    key_strategy: str

    def __call__(self, index_range: slice = slice(None)) -> None:
        self.deployment.send_events(self.events[index_range], self.key_strategy)


type Fault = Callable[[ChunkPublisher], None]


class FaultInjector:
    """Each fault is a method that injects it, publishes its events, and restores any server that it broke.

    `extra_fault` names a patch from `tests.harness.fault_injection` that every worker gets, or is empty.
    """

    def __init__(
        self, deployment: Deployment, kafka: KafkaCluster, redis: RedisServer, seed: int, extra_fault: str
    ) -> None:
        self._deployment = deployment
        self._kafka = kafka
        self._redis = redis
        self._rng = random.Random(seed)
        self._extra_fault = extra_fault
        self._previous_snapshot: bytes | None = None
        # The servers that faults have started.
        self.resources = ExitStack()
        self.weights: dict[Fault, int] = {
            self.kill_worker_at_step: 7,
            self.kill_worker: 3,
            self.kill_reader: 2,
            self.terminate_worker: 3,
            self.suspend_worker: 2,
            self.raise_engine_exception: 2,
            self.suspend_redis: 1,
            self.restore_stale_redis_snapshot: 2,
            self.restart_redis_empty: 1,
            self.exhaust_redis_memory: 1,
            self.evict_redis_keys: 1,
            self.fail_over_redis: 2,
            self.restart_broker: 1,
            self.suspend_broker: 1,
            self.reject_output_records: 1,
            self.add_partition: 1,
            self.erase_courier: 2,
            self.truncate_logs: 2,
            self.truncate_output_logs: 2,
            self.remove_partition_leader: 2,
        }

    def choose_fault(self) -> Fault:
        return self._rng.choices(list(self.weights), list(self.weights.values()))[0]

    def switch_deployment(self, deployment: Deployment) -> None:
        """Stops the running workers, and directs later faults at `deployment`, which has the same servers."""
        for worker in self.get_running_workers():
            worker.stop()
        self._deployment = deployment
        self._previous_snapshot = None

    def get_running_workers(self) -> list[ChildProcess]:
        for worker in self._deployment.workers:
            if worker.process.poll() not in (None, 0, -signal.SIGKILL, -signal.SIGTERM):
                sys.exit(f"{worker.name} exited unexpectedly:\n{worker.read_log_tail()}")
        return [worker for worker in self._deployment.workers if worker.process.poll() is None]

    def start_worker(self, *injected_faults: str) -> ChildProcess:
        fault_names = filter(None, ("shorten_session_timeout", self._extra_fault, *injected_faults))
        return self._deployment.start_worker("+".join(fault_names))

    def replenish_workers(self) -> None:
        """Starts workers up to a random count of at most `MAX_WORKERS`, and waits until each has its shards."""
        for _ in range(self._rng.randint(1, MAX_WORKERS) - len(self.get_running_workers())):
            self.start_worker()
        wait_until(
            lambda: len(self._deployment.get_assigned_shards()) == len(self.get_running_workers()), timeout_s=300
        )

    def kill_worker_at_step(self, publish_events: Callable[[], None]) -> None:
        self._free_worker_slot()
        worker = self.start_worker(f"kill_at_step:{self._rng.choice(list(CRASH_POINTS))}:1")
        wait_until(lambda: ASSIGNMENT_LOG_MESSAGE in worker.read_log_tail())
        publish_events()
        worker.process.wait(timeout=120)

    def kill_worker(self, publish_events: Callable[[], None]) -> None:
        publish_events()
        self._choose_worker().kill()

    def kill_reader(self, publish_events: Callable[[], None]) -> None:
        publish_events()
        for reader in get_reader_processes(self._rng.choice(self.get_running_workers())):
            reader.kill()

    def terminate_worker(self, publish_events: Callable[[], None]) -> None:
        publish_events()
        self._choose_worker().stop()

    def suspend_worker(self, publish_events: Callable[[], None]) -> None:
        self._suspend_process(self._choose_worker(), publish_events, duration_s=5)

    def raise_engine_exception(self, publish_events: Callable[[], None]) -> None:
        self._free_worker_slot()
        worker = self.start_worker(f"raise_once:{self._rng.randrange(10)}")
        wait_until(lambda: ASSIGNMENT_LOG_MESSAGE in worker.read_log_tail(200))
        publish_events()

    def suspend_redis(self, publish_events: Callable[[], None]) -> None:
        self._suspend_process(self._redis.child, publish_events, duration_s=self._rng.choice((2, 11)))

    def restore_stale_redis_snapshot(self, publish_events: Callable[[], None]) -> None:
        self._deployment.redis.save()
        snapshot_path = self._redis.data_directory / "dump.rdb"
        current_snapshot = snapshot_path.read_bytes()
        stale_snapshot = self._previous_snapshot or current_snapshot
        self._previous_snapshot = current_snapshot
        publish_events()
        self._restart_redis(lambda: snapshot_path.write_bytes(stale_snapshot))

    def restart_redis_empty(self, publish_events: Callable[[], None]) -> None:
        publish_events()
        self._restart_redis(lambda: (self._redis.data_directory / "dump.rdb").unlink(missing_ok=True))

    def exhaust_redis_memory(self, publish_events: Callable[[], None]) -> None:
        self._deployment.redis.config_set("maxmemory", 1)
        publish_events()
        time.sleep(2)
        self._deployment.redis.config_set("maxmemory", 0)

    def evict_redis_keys(self, publish_events: Callable[[], None]) -> None:
        """Redis evicts random keys until one of the checkpoint's is gone. A killed worker then causes a restore."""
        client = self._deployment.redis
        state_pattern = self._deployment.settings.key("state:city:*")
        publish_events()
        state_keys = client.keys(state_pattern)
        client.config_set("maxmemory-policy", "allkeys-random")
        memory_limit = client.info("memory")["used_memory"]
        while memory_limit > 1 and state_keys and client.exists(*state_keys) == len(state_keys):
            memory_limit = memory_limit * 9 // 10 or 1
            client.config_set("maxmemory", memory_limit)
        client.config_set("maxmemory", 0, "maxmemory-policy", "noeviction")
        self._choose_worker().kill()

    def fail_over_redis(self, publish_events: Callable[[], None]) -> None:
        """A replica that lags by these events takes over the address. The old primary keeps its connections open."""
        old_primary = self._redis
        self._redis = self.resources.enter_context(start_replica(old_primary))
        stop_replication(self._redis)
        publish_events()
        switch_address(old_primary, self._redis, demotes_old_primary=self._rng.random() < 0.5)
        switch_time_ms = get_wall_clock_ms()
        self._deployment.redis.connection_pool.disconnect()

        def count_new_heartbeats() -> int:
            return sum(heartbeat["written_at"] > switch_time_ms for heartbeat in self._deployment.read_heartbeats())

        wait_until(lambda: count_new_heartbeats() >= len(self.get_running_workers()))
        old_primary.kill()

    def restart_broker(self, publish_events: Callable[[], None]) -> None:
        publish_events()
        broker = self._rng.choice(list(self._kafka.brokers.values()))
        self._rng.choice((broker.stop, broker.kill))()
        self._kafka.start()

    def suspend_broker(self, publish_events: Callable[[], None]) -> None:
        publish_events()
        broker = self._rng.choice(list(self._kafka.brokers.values()))
        self._suspend_process(broker.child, lambda: None, duration_s=4)

    def truncate_logs(self, publish_events: ChunkPublisher) -> None:
        """Every broker loses input that was read, new events take its offsets, and the producer resends the rest."""
        deployment = self._deployment
        middle_index = len(publish_events.events) // 2
        report_count = self._count_log_messages("was truncated")
        end_offsets = deployment.fetch_end_offsets((PINGS_TOPIC, ORDERS_TOPIC, RIDES_TOPIC))
        publish_events(slice(middle_index))
        deployment.wait_for_end_offsets(timeout_s=300)
        are_workers_stopped = self._rng.random() < 0.5
        if are_workers_stopped:
            for worker in self.get_running_workers():
                worker.stop()
        self._kafka.kill()
        for (topic, partition), offset in end_offsets.items():
            self._kafka.truncate_log(topic, partition, offset)
        self._kafka.start()
        publish_events(slice(middle_index, None))
        publish_events(slice(middle_index))
        if are_workers_stopped:
            self.start_worker()
        wait_until(lambda: self._count_log_messages("was truncated") > report_count, timeout_s=300)

    def truncate_output_logs(self, publish_events: Callable[[], None]) -> None:
        """Every broker loses predictions that it had acknowledged, and that a checkpoint already covers."""
        deployment = self._deployment
        end_offsets = deployment.fetch_end_offsets(PREDICTION_TOPICS)
        publish_events()
        deployment.wait_for_end_offsets(timeout_s=300)
        published_ids = read_prediction_ids(deployment)
        self._kafka.kill()
        for (topic, partition), offset in end_offsets.items():
            self._kafka.truncate_log(topic, partition, offset)
        self._kafka.start()

        def has_published_ids() -> bool:
            # A partition can still be electing its leader.
            with suppress(KafkaUnavailable):
                return all(ids >= published_ids[topic] for topic, ids in read_prediction_ids(deployment).items())
            return False

        wait_until(has_published_ids)

    def remove_partition_leader(self, publish_events: Callable[[], None]) -> None:
        """A partition has no leader until the running workers and a new one have all reported it."""
        self._kafka.brokers[self._rng.choice(ORDER_BROKER_IDS)].kill()
        with ThreadPoolExecutor(max_workers=1) as executor:
            # It blocks until the partition has a leader again.
            publishing = executor.submit(publish_events)
            self._free_worker_slot()
            self.start_worker()
            workers = self.get_running_workers()
            stall_pattern = re.compile(rf"{ORDERS_TOPIC} partition \d+ is stalled")
            wait_until(lambda: all(stall_pattern.search(worker.read_log_tail(200)) for worker in workers))
            self._kafka.start()
            publishing.result()

    def reject_output_records(self, publish_events: Callable[[], None]) -> None:
        self._deployment.set_max_message_bytes("pickup-etas", 10)
        publish_events()
        time.sleep(2)
        self._deployment.set_max_message_bytes("pickup-etas", 1_000_000)

    def add_partition(self, publish_events: Callable[[], None]) -> None:
        settings = self._deployment.settings
        admin = make_admin_client(settings)
        topic = settings.topic(self._rng.choice(("courier-pings", "order-events")))
        partition_count = len(admin.list_topics(timeout=60).topics[topic].partitions)
        admin.create_partitions([NewPartitions(topic, partition_count + 1)])[topic].result()
        publish_events()

    def erase_courier(self, publish_events: ChunkPublisher) -> None:
        """A new courier is erased while workers run or one dies. No later fault or rebuild may restore them."""
        deployment = self._deployment
        courier_id = f"{ERASED_COURIER_PREFIX}{self._rng.getrandbits(32)}"
        order_id = f"{ERASED_ORDER_PREFIX}{self._rng.getrandbits(32)}"
        keys = [deployment.settings.key(f"courier:{courier_id}"), deployment.settings.key(f"order:{order_id}")]
        ping = {"courier_id": courier_id, "ts": START_MS, "lat": 52.5, "lng": 13.4}
        assignment = ping | {"type": "assigned", "order_id": order_id}
        deployment.send_events([(PINGS_TOPIC, ping), (ORDERS_TOPIC, assignment)], publish_events.key_strategy)
        wait_until(lambda: deployment.redis.exists(*keys), len(keys), timeout_s=300)
        publish_events()
        if self._rng.random() < 0.5:
            self._choose_worker().kill()
        erase_couriers(deployment.settings, [courier_id])
        assert not deployment.redis.exists(*keys)

    def _choose_worker(self) -> ChildProcess:
        running = self.get_running_workers()
        return running[int(self._rng.random() * len(running))]

    def _count_log_messages(self, text: str) -> int:
        return sum(worker.log_path.read_text().count(text) for worker in self._deployment.workers)

    def _free_worker_slot(self) -> None:
        if len(self.get_running_workers()) >= MAX_WORKERS:
            self.get_running_workers()[0].stop()

    def _suspend_process(self, child: ChildProcess, while_suspended: Callable[[], None], duration_s: float) -> None:
        child.process.send_signal(signal.SIGSTOP)
        while_suspended()
        time.sleep(duration_s)
        child.process.send_signal(signal.SIGCONT)

    def _restart_redis(self, modify_files: Callable[[], object]) -> None:
        self._redis.kill()
        modify_files()
        self._redis.start()
        self._deployment.redis.connection_pool.disconnect()


def read_prediction_ids(deployment: Deployment) -> dict[str, set[str]]:
    """Returns the ids in each prediction topic, except those that depend on timing: updates and erased orders."""
    return {
        topic: {
            record["id"]
            for record in deployment.read_topic(topic)
            if record.get("kind") != "update" and ERASED_ORDER_PREFIX not in record["id"]
        }
        for topic in PREDICTION_TOPICS
    }


def find_unpublished_promises(deployment: Deployment) -> list[str]:
    """Returns the ids of the orders whose key lacks a promise that was published, or holds one that was not."""
    orders = deployment.read_online_values("order")
    order_ids = []
    for topic, field in (("pickup-etas", "promise"), ("delivery-etas", "delivery_promise")):
        records = [record for record in deployment.read_topic(topic) if record["kind"] == "promise"]
        published = {(record["order_id"], record["ts"], record["eta_s"]) for record in records}
        published_ids = {record["id"] for record in records}
        for order in orders:
            order_id = order["order_id"]
            if promise := order[field]:
                is_wrong = (order_id, promise["ts"], promise["eta_s"]) not in published
            else:
                # Only an order with a drop-off point has a delivery promise.
                promise_id = format_prediction_id("promise", order_id, order["reuse_count"])
                is_wrong = field == "promise" or promise_id in published_ids
            if is_wrong:
                order_ids.append(order_id)
    return order_ids


def run_live_phase(injector: FaultInjector, deployment: Deployment, fault_count: int, seed: int) -> None:
    """Injects `fault_count` faults among the cases that need the wall clock or a trained model, and checks them."""
    injector.switch_deployment(deployment)
    injector.replenish_workers()
    scenario = LiveScenario(deployment, seed)
    scenario.wait_for_live_watermark()
    for index in range(fault_count):
        name = LIVE_FAULT_NAMES[index % len(LIVE_FAULT_NAMES)]
        print(f"live fault {index + 1}: {name}, {len(injector.get_running_workers())} running", flush=True)
        key_strategy = KEY_STRATEGIES[index % len(KEY_STRATEGIES)]
        getattr(injector, name)(ChunkPublisher(deployment, scenario.generate_events(), key_strategy))
        injector.replenish_workers()
    scenario.assert_expected_outputs()
    print(f"{len(scenario.events):,} live events, {fault_count} faults: the outputs equal the reference model's")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kinds", nargs="+", help="inject only these faults, in turn, such as truncate_logs")
    parser.add_argument("--break-order", action="store_true", help="checkpoint before publishing: the run must fail")
    args = parser.parse_args(argv)
    events = generate_events(
        args.seed, args.events, courier_count=max(20, args.events // 1000), duration_hours=12, ping_fraction=0.92
    )
    insert_edge_cases(random.Random(args.seed), events, EDGE_CASE_GROUP_COUNT)
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        kafka = stack.enter_context(KafkaCluster())
        redis = stack.enter_context(RedisServer())
        # A failover moves this address to another server, and changes `redis.url`.
        primary_url = redis.url

        def create_deployment(prefix: str, **settings: str) -> Deployment:
            (directory / prefix).mkdir()
            deployment = Deployment(kafka.address, primary_url, prefix, directory / prefix, **settings)
            deployment.create_assigned_topic(ORDERS_TOPIC, [[node_id] for node_id in ORDER_BROKER_IDS])
            deployment.create_topics()
            return deployment

        with create_deployment("reference", refresh="10m") as reference:
            reference.send_events(events)
            reference.start_worker()
            reference.assert_no_data_loss(events, timeout_s=600)
            reference.wait_for_end_offsets()
            pinged_courier_ids = {event["courier_id"] for topic, event in events if topic == "courier-pings"}
            expected_state = reference.read_online_state(pinged_courier_ids)
            backfilled_ids = find_backfilled_order_ids(events)
            expected_state["orders"] = ignore_backfilled_keys(expected_state["orders"], backfilled_ids)
            expected_ids = read_prediction_ids(reference)
        deployment = stack.enter_context(create_deployment("faulty", refresh="10m"))
        extra_fault = "checkpoint_before_publishing" if args.break_order else ""
        injector = FaultInjector(deployment, kafka, redis, args.seed, extra_fault)
        stack.enter_context(injector.resources)
        fault_counts = Counter[str]()
        for index in range(args.faults):
            start = len(events) * index // args.faults
            end = len(events) * (index + 1) // args.faults
            key_strategy = KEY_STRATEGIES[index % len(KEY_STRATEGIES)]
            injector.replenish_workers()
            fault = getattr(injector, args.kinds[index % len(args.kinds)]) if args.kinds else injector.choose_fault()
            print(f"fault {index + 1}: {fault.__name__}, {len(injector.get_running_workers())} running", flush=True)
            fault(ChunkPublisher(deployment, events[start:end], key_strategy))
            fault_counts[fault.__name__] += 1
        injector.replenish_workers()
        deployment.wait_for_end_offsets(timeout_s=600)
        deployment.assert_no_data_loss(events, timeout_s=30)
        differences = diff_states(deployment.read_online_state(pinged_courier_ids), expected_state)
        assert not differences, differences
        wait_until(lambda: read_prediction_ids(deployment), expected_ids, timeout_s=30)
        wait_until(lambda: find_unpublished_promises(deployment), [], timeout_s=30)
        deployment.assert_expected_etas(events, watermark_ms=max(event["ts"] for _, event in events))
        assert not deployment.read_topic("dead-letters")
        assert ERASED_COURIER_PREFIX not in deployment.dump_redis_keys()
        id_counts = {topic: len(ids) for topic, ids in expected_ids.items()}
        print(f"{len(events):,} events, {args.faults} faults: {dict(fault_counts)}")
        print(f"The online state and the prediction ids equal those of the fault-free run: {id_counts}")
        if not args.kinds:
            live_deployment = stack.enter_context(create_deployment("live", **LIVE_SETTINGS))
            live_fault_count = max(args.faults // FAULTS_PER_LIVE_FAULT, MIN_LIVE_FAULT_COUNT)
            run_live_phase(injector, live_deployment, live_fault_count, args.seed)


if __name__ == "__main__":
    main()
