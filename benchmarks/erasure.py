"""Measures the CPU time of `curbcast erase` for many couriers, beside a worker with many archived orders."""

import argparse
import random
import resource
import subprocess
import sys
from collections.abc import Iterator

import psutil

from benchmarks.environment import BenchmarkEnvironment, open_environment
from tests.harness.deployment import Deployment, get_reader_processes
from tests.harness.event_generator import START_MS

ORDERS_PER_COURIER = 10
# An order is assigned every so often, so that all but the last ones are archived, in full pages.
ORDER_INTERVAL_MS = 500


def generate_orders(order_count: int) -> Iterator[tuple[str, dict[str, object]]]:
    """Yields finished orders. The couriers take turns, so each one's orders are spread over the archive's pages."""
    courier_count = order_count // ORDERS_PER_COURIER
    for index in range(order_count):
        ids = {"order_id": f"o{index}", "courier_id": f"c{index % courier_count}"}
        ts = START_MS + index * ORDER_INTERVAL_MS
        yield "order-events", {"type": "assigned", "ts": ts, "lat": 52.5, "lng": 13.4, **ids}
        yield "order-events", {"type": "delivered", "ts": ts + ORDER_INTERVAL_MS // 2, **ids}


def count_hot_orders(deployment: Deployment) -> int:
    return sum(deployment.redis.hlen(key) for key in deployment.redis.scan_iter("*:orders", count=10_000))


def measure_erasure(
    environment: BenchmarkEnvironment, prefix: str, order_count: int, erased_count: int
) -> dict[str, float]:
    """Returns each process's CPU seconds while `erased_count` couriers are erased beside `order_count` orders."""
    settings = environment.build_settings(prefix)
    with Deployment(settings.kafka, settings.redis, prefix, environment.directory) as deployment:
        deployment.create_topics()
        deployment.send_events(generate_orders(order_count))
        worker = deployment.start_worker()
        deployment.wait_for_end_offsets(timeout_s=600)
        print(f"{count_hot_orders(deployment)} of {order_count} orders are not archived")
        worker_processes = [psutil.Process(worker.process.pid), *get_reader_processes(worker)]

        def read_cpu_times_s() -> dict[str, float]:
            children_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            redis_usage = deployment.redis.info("cpu")
            return {
                "erase command": children_usage.ru_utime + children_usage.ru_stime,
                "worker": sum(sum(process.cpu_times()[:2]) for process in worker_processes),
                "Redis": redis_usage["used_cpu_user"] + redis_usage["used_cpu_sys"],
            }

        erased_indexes = random.Random(0).sample(range(order_count // ORDERS_PER_COURIER), erased_count)
        courier_ids = [f"c{index}" for index in erased_indexes]
        command = [sys.executable, "-m", "curbcast", "erase", *courier_ids, *deployment.build_cli_arguments()]
        start_times_s = read_cpu_times_s()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        end_times_s = read_cpu_times_s()
        assert len(deployment.read_online_values("order")) == order_count - erased_count * ORDERS_PER_COURIER
    return {name: end_times_s[name] - start_times_s[name] for name in start_times_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orders", type=int, default=100_000)
    parser.add_argument("--couriers", type=int, default=1000, help="how many to erase")
    args = parser.parse_args()
    with open_environment() as environment:
        cpu_times_s = measure_erasure(environment, "erasure", args.orders, args.couriers)
    for name, cpu_s in (cpu_times_s | {"total": sum(cpu_times_s.values())}).items():
        print(f"{name}: {cpu_s:.2f} s of CPU")


if __name__ == "__main__":
    main()
