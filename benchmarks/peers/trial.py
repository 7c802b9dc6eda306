"""Times one run of curbcast, a peer or the baseline over a backlog, and verifies its outputs."""

import secrets
import time
from contextlib import closing
from dataclasses import dataclass

import msgspec
import psutil

from benchmarks.consumer_baseline import measure_baseline_seconds
from benchmarks.environment import (
    CURRENT_VERSION,
    PICKUP_ONLY_OPTIONS,
    BenchmarkEnvironment,
    WorkerVersion,
    get_cpu_seconds,
)
from benchmarks.peers.catalog import Peer
from benchmarks.peers.outputs import JobOutputs, OutputCollector
from benchmarks.release import extract_release
from benchmarks.workload import generate_workload_events, publish_workload
from curbcast.local.process import ChildProcess
from curbcast.schemas.errors import CurbcastError

# Holds the number of events that a peer has written to Redis. The peer creates it, as 0, at its first record.
_PROGRESS_KEY = "peer-progress"
_PEER_SETTING_NAMES = ("kafka", "redis", "prefix", "zones", "models", "predict", "refresh")


@dataclass(frozen=True)
class TrialResult:
    """`cpu_s` covers all of the program's processes and threads, and excludes Kafka and Redis."""

    event_count: int
    elapsed_s: float
    cpu_s: float
    eta_match_rate: float | None = None

    @property
    def events_per_s(self) -> float:
        return self.event_count / self.elapsed_s

    @property
    def cpu_us_per_event(self) -> float:
        return 1e6 * self.cpu_s / self.event_count


class TrialRunner:
    """Publishes `event_count` events to the topics of `prefix`, and runs trials on that backlog."""

    def __init__(self, environment: BenchmarkEnvironment, prefix: str, event_count: int, courier_count: int) -> None:
        self._environment = environment
        self._event_count = event_count
        self.release = extract_release(environment.directory)
        self._options = PICKUP_ONLY_OPTIONS | {"models": str(self.release.models_directory)}
        self._settings = environment.build_settings(prefix, **self._options)
        self.event_counts = publish_workload(self._settings, generate_workload_events(event_count, courier_count))
        self._expected_outputs: JobOutputs | None = None

    def run_baseline(self) -> TrialResult:
        end_offsets = self._environment.get_end_offsets(self._settings.prefix)
        cpu_start_s = time.process_time()
        elapsed_s = measure_baseline_seconds(self._settings, end_offsets)
        return TrialResult(self._event_count, elapsed_s, cpu_s=time.process_time() - cpu_start_s)

    def run_curbcast(self, version: WorkerVersion = CURRENT_VERSION) -> TrialResult:
        """Runs one worker of `version`. The outputs of the first call are the expected outputs of all later trials."""
        with closing(OutputCollector(self._settings)) as collector:
            measurement = self._environment.drain_backlog(self._settings.prefix, version, **self._options)
            outputs = collector.collect_outputs(self._environment.redis)
        if empty_names := [name for name, values in outputs.exact_values.items() if not values]:
            raise CurbcastError(f"{self._event_count:,} events give no {' or '.join(empty_names)} to compare")
        self._expected_outputs = self._expected_outputs or outputs
        return self._verify_trial(measurement.elapsed_s, measurement.cpu_s[0], outputs)

    def run_peer(self, peer: Peer, timeout_s: float) -> TrialResult:
        """Times `peer` from its first record until Redis reflects the last one and Kafka has all predictions.

        Raises `CurbcastError` if it exits, exceeds `timeout_s`, or gives outputs that differ from curbcast's.
        """
        if self._expected_outputs is None:
            self.run_curbcast()
        redis = self._environment.redis
        progress_key = self._settings.key(_PROGRESS_KEY)
        expected_prediction_count = len(self._expected_outputs.eta_s)
        redis.flushall()
        with closing(OutputCollector(self._settings)) as collector:

            def is_finished() -> bool:
                has_processed_all = int(redis.get(progress_key)) >= self._event_count
                return has_processed_all and collector.count_predictions() >= expected_prediction_count

            child = self._start_peer(peer)
            try:
                child.wait_until(lambda: redis.exists(progress_key), timeout_s)
                started_at = time.perf_counter()
                process = psutil.Process(child.process.pid)
                cpu_start_s = get_cpu_seconds(process)
                child.wait_until(is_finished, timeout_s)
                elapsed_s = time.perf_counter() - started_at
                cpu_s = get_cpu_seconds(process) - cpu_start_s
            finally:
                child.kill()
            return self._verify_trial(elapsed_s, cpu_s, collector.collect_outputs(redis))

    def _start_peer(self, peer: Peer) -> ChildProcess:
        name = f"peer-{secrets.token_hex(4)}"
        state_directory = self._environment.directory / name
        state_directory.mkdir()
        config = {
            "settings": {setting_name: getattr(self._settings, setting_name) for setting_name in _PEER_SETTING_NAMES},
            "events": self._event_count,
            "name": name,
            "folder": str(state_directory),
            "options": peer.options,
        }
        source_directory = self.release.source_directory
        module = f"benchmarks.peers.programs.{peer.module}"
        command = [peer.ensure_interpreter(source_directory), "-m", module, msgspec.json.encode(config).decode()]
        return self._environment.start_process(peer.module, command, source_directory)

    def _verify_trial(self, elapsed_s: float, cpu_s: float, outputs: JobOutputs) -> TrialResult:
        if differences := outputs.find_differences(self._expected_outputs):
            raise CurbcastError("; ".join(differences))
        return TrialResult(self._event_count, elapsed_s, cpu_s, outputs.compute_eta_match_rate(self._expected_outputs))
