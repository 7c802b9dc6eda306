"""Runs curbcast, its release, the peers and the baseline in interleaved rounds.

A peer that fails, or whose outputs differ from curbcast's, is dropped from the comparison; the others continue.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from subprocess import SubprocessError

from benchmarks.environment import BenchmarkEnvironment
from benchmarks.peers.catalog import Peer
from benchmarks.peers.trial import TrialResult, TrialRunner
from benchmarks.release import RELEASE_VERSION
from benchmarks.workload import format_event_counts
from curbcast.schemas.errors import CurbcastError

CURBCAST_TITLE = "curbcast"
RELEASE_TITLE = f"curbcast {RELEASE_VERSION}"
BASELINE_TITLE = "baseline: consume and decode"
_MIN_REDUCED_EVENT_COUNT = 10_000


@dataclass
class ComparisonResults:
    """By title, either one trial for each round or an error message."""

    workload_description: str
    trials: dict[str, list[TrialResult]] = field(default_factory=lambda: defaultdict(list))
    failures: dict[str, str] = field(default_factory=dict)


def run_comparison(
    environment: BenchmarkEnvironment,
    peers: Sequence[Peer],
    *,
    event_count: int,
    courier_count: int,
    round_count: int,
    timeout_s: float,
    use_all_events: bool = False,
    prefix: str = "peers",
) -> ComparisonResults:
    """Runs `round_count` rounds. Slow peers get only the first events, unless `use_all_events` is set.

    `timeout_s` limits a peer's startup, and separately its run. Raises `CurbcastError` if curbcast itself fails.
    """
    full_runner = TrialRunner(environment, prefix, event_count, courier_count)
    runners_by_event_count = {event_count: full_runner}
    results = ComparisonResults(f"{courier_count:,} couriers, {format_event_counts(full_runner.event_counts)}")
    trial_functions = {
        CURBCAST_TITLE: full_runner.run_curbcast,
        RELEASE_TITLE: partial(full_runner.run_curbcast, full_runner.release),
    }
    for peer in peers:
        count = event_count if use_all_events else _compute_peer_event_count(peer, event_count)
        if count not in runners_by_event_count:
            runners_by_event_count[count] = TrialRunner(environment, f"{prefix}-{count}", count, courier_count)
        try:
            peer.ensure_interpreter(full_runner.release.source_directory)
            trial_functions[peer.title] = partial(runners_by_event_count[count].run_peer, peer, timeout_s)
        except (CurbcastError, OSError, SubprocessError) as error:
            results.failures[peer.title] = f"cannot create its virtual environment: {error}"
    trial_functions[BASELINE_TITLE] = full_runner.run_baseline
    for round_number in range(1, round_count + 1):
        for title, run_trial in trial_functions.items():
            if title in results.failures:
                continue
            try:
                trial = run_trial()
            except CurbcastError as error:
                if title == CURBCAST_TITLE:
                    raise
                results.failures[title] = str(error)
                results.trials.pop(title, None)
                summary = "failed"
            else:
                results.trials[title].append(trial)
                summary = f"{trial.events_per_s:,.0f} events/s, {trial.cpu_us_per_event:.1f} µs of CPU per event"
            print(f"round {round_number}, {title}: {summary}", file=sys.stderr, flush=True)
    return results


def _compute_peer_event_count(peer: Peer, event_count: int) -> int:
    if peer.event_count_divisor == 1:
        return event_count
    reduced_count = round(event_count // peer.event_count_divisor, ndigits=-4)
    return min(event_count, max(reduced_count, _MIN_REDUCED_EVENT_COUNT))
