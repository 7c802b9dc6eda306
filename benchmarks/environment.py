"""Runs Apache Kafka, Redis and worker processes, and measures the workers from outside."""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import psutil

from benchmarks.workload import build_workload_scenario
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.local.process import ChildProcess
from curbcast.local.redis_server import RedisServer
from curbcast.schemas.events import INPUT_TOPICS
from curbcast.schemas.settings import Settings, format_option_name
from curbcast.simulator.city_map import write_zones
from curbcast.streams.checkpoint.redis_client import make_redis_client
from curbcast.streams.checkpoint.state_metadata import fetch_offset_bounds
from curbcast.streams.kafka.clients import fetch_cluster_metadata, make_consumer
from tests.harness.apache_kafka import ApacheKafka

PROJECT_ROOT = Path(__file__).resolve().parent.parent
ETA_ONLY_OPTIONS = {"predict": "pickup-eta,trip-eta", "refresh": "off"}
FOUR_MODELS_OPTIONS = {"predict": "pickup-eta,trip-eta,od-demand,parking"}
PICKUP_ONLY_OPTIONS = {"predict": "pickup-eta", "refresh": "off"}
# A worker logs this when it has been assigned its shards, before its first fetch.
ASSIGNMENT_LOG_MESSAGE = "serving shards"
_RUN_TIMEOUT_S = 900
_REDIS_TIMEOUT_S = 60
_KAFKA_JAVA_OPTIONS = ["-Xms1g", "-Xmx1g"]


class WorkerVersion(NamedTuple):
    """A source tree that workers run from, and the Redis key, without prefix, in which they checkpoint offsets."""

    name: str
    source_directory: Path
    offsets_key: str

    @property
    def models_directory(self) -> Path:
        """The demo's models."""
        return self.source_directory / DEMO_MODELS_DIRECTORY.relative_to(DEMO_MODELS_DIRECTORY.parents[2])


CURRENT_VERSION = WorkerVersion("current", PROJECT_ROOT, offsets_key="state:offsets")


@dataclass(frozen=True)
class WorkerMeasurement:
    """Covers the time from the shard assignment to the checkpoint that includes the last event."""

    elapsed_s: float
    # One value for each worker.
    cpu_s: list[float]
    peak_bytes: int
    redis_cpu_s: float
    # From the start of the process to the shard assignment.
    startup_s: float = 0


class RedisUsage(NamedTuple):
    """Totals since the server started."""

    cpu_s: float
    command_count: int


class BenchmarkEnvironment:
    """Starts workers on the broker `kafka` and on `redis_url`. Logs and other files go into `directory`."""

    def __init__(self, kafka: str, redis_url: str, directory: Path) -> None:
        self.directory = directory
        self._log_numbers = count(1)
        self._default_options = {
            "kafka": kafka,
            "redis": redis_url,
            "zones": str(write_zones(build_workload_scenario(), directory / "zones.geojson")),
            "models": str(DEMO_MODELS_DIRECTORY),
            "metrics": "off",
        }
        self.redis = make_redis_client(Settings(redis=redis_url), _REDIS_TIMEOUT_S)

    def build_settings(self, prefix: str, **overrides: Any) -> Settings:
        return Settings(prefix=prefix, **self._default_options | overrides)

    def start_process(
        self, name: str, command: Sequence[str | Path], source_directory: Path = PROJECT_ROOT
    ) -> ChildProcess:
        """Starts `command` with `source_directory` as its `PYTHONPATH`."""
        log_path = self.directory / f"{name}-{next(self._log_numbers)}.log"
        return ChildProcess(name, command, log_path, os.environ | {"PYTHONPATH": str(source_directory)})

    def start_worker(
        self, prefix: str, version: WorkerVersion = CURRENT_VERSION, *, republishes: bool = False, **overrides: str
    ) -> ChildProcess:
        """Starts a worker of `version`. `overrides` are settings.

        With `republishes`, it publishes every prediction again after Redis is flushed, as the release does.
        """
        options = self._default_options | {"prefix": prefix} | overrides
        arguments = [f"{format_option_name(name)}={value}" for name, value in options.items()]
        is_patched = republishes and version is CURRENT_VERSION
        program = ["tests.harness.fault_injection", "ignore_published_predictions"] if is_patched else ["curbcast"]
        return self.start_process(
            "worker", [sys.executable, "-m", *program, "worker", *arguments], version.source_directory
        )

    def get_end_offsets(self, prefix: str) -> dict[str, int]:
        """Returns the end offset of each non-empty input partition, by `topic/partition`."""
        settings = self.build_settings(prefix)
        topics = fetch_cluster_metadata(settings).topics
        end_offsets = {}
        with closing(make_consumer(settings)) as consumer:
            for topic in map(settings.topic, INPUT_TOPICS):
                bounds = fetch_offset_bounds(consumer, topic, len(topics[topic].partitions))
                end_offsets |= {f"{topic}/{partition}": end for partition, (_, end) in enumerate(bounds) if end}
        return end_offsets

    def is_checkpointed(
        self, prefix: str, end_offsets: dict[str, int], version: WorkerVersion = CURRENT_VERSION
    ) -> bool:
        """Returns whether every state scope that reads a partition has checkpointed its entry in `end_offsets`."""
        checkpoints = self.redis.hvals(f"{prefix}:{version.offsets_key}")
        scopes = [msgspec.json.decode(checkpoint)["offsets"] for checkpoint in checkpoints]
        return all(
            min((offsets[partition] for offsets in scopes if partition in offsets), default=0) >= end_offset
            for partition, end_offset in end_offsets.items()
        )

    def drain_backlog(
        self, prefix: str, version: WorkerVersion = CURRENT_VERSION, **overrides: str
    ) -> WorkerMeasurement:
        """Flushes Redis, and measures one worker until it has processed all records in the topics of `prefix`."""
        end_offsets = self.get_end_offsets(prefix)
        self.redis.flushall()
        launched_at = time.perf_counter()
        worker = self.start_worker(prefix, version, republishes=True, **overrides)
        try:
            wait_for_assignment(worker)
            startup_s = time.perf_counter() - launched_at
            measurement = self.measure_workers([worker], lambda: self.is_checkpointed(prefix, end_offsets, version))
            return replace(measurement, startup_s=startup_s)
        finally:
            worker.stop()

    def measure_workers(self, workers: Sequence[ChildProcess], is_done: Callable[[], bool]) -> WorkerMeasurement:
        """Measures `workers` from now until `is_done` returns True."""
        processes = [psutil.Process(worker.process.pid) for worker in workers]
        started_at = time.perf_counter()
        cpu_starts_s = list(map(get_cpu_seconds, processes))
        redis_cpu_start_s = self.get_redis_usage().cpu_s
        process_trees = list(map(get_process_tree, processes))
        peak_bytes = 0

        def sample_memory_and_check_done() -> bool:
            nonlocal peak_bytes
            peak_bytes = max(peak_bytes, *map(get_resident_bytes, process_trees))
            return is_done()

        workers[0].wait_until(sample_memory_and_check_done, _RUN_TIMEOUT_S)
        return WorkerMeasurement(
            elapsed_s=time.perf_counter() - started_at,
            cpu_s=[get_cpu_seconds(process) - start for process, start in zip(processes, cpu_starts_s, strict=True)],
            peak_bytes=peak_bytes,
            redis_cpu_s=self.get_redis_usage().cpu_s - redis_cpu_start_s,
        )

    def get_redis_usage(self) -> RedisUsage:
        info = self.redis.info()
        return RedisUsage(info["used_cpu_user"] + info["used_cpu_sys"], info["total_commands_processed"])

    def get_redis_memory_bytes(self) -> int:
        return self.redis.info("memory")["used_memory"]


@contextmanager
def open_environment(kafka: str | None = None) -> Iterator[BenchmarkEnvironment]:
    """Starts Redis, and also Apache Kafka unless `kafka` gives the address of a running broker."""
    with ExitStack() as stack:
        kafka = kafka or stack.enter_context(ApacheKafka(java_options=_KAFKA_JAVA_OPTIONS)).address
        redis = stack.enter_context(RedisServer())
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        yield BenchmarkEnvironment(kafka, redis.url, directory)


def wait_for_assignment(worker: ChildProcess) -> None:
    """Blocks until `worker` has logged its shard assignment."""
    worker.wait_until(lambda: ASSIGNMENT_LOG_MESSAGE in worker.read_log_tail())


def get_cpu_seconds(process: psutil.Process) -> float:
    """Returns the CPU time of `process` and its descendants, including those that have exited."""
    cpu_times = [member.cpu_times() for member in get_process_tree(process)]
    return sum(times.user + times.system + times.children_user + times.children_system for times in cpu_times)


def get_process_tree(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def get_resident_bytes(processes: list[psutil.Process]) -> int:
    """Returns the total RSS of those `processes` that still run. A shared page counts once for each process."""
    total_bytes = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_info().rss
    return total_bytes
