from copy import deepcopy
from dataclasses import replace

import pytest

from benchmarks.environment import open_environment
from benchmarks.peers.catalog import PEERS, Peer
from benchmarks.peers.comparison import BASELINE_TITLE, CURBCAST_TITLE, RELEASE_TITLE, run_comparison
from benchmarks.peers.outputs import JobOutputs
from benchmarks.peers.report import format_comparison
from curbcast.schemas.predictions import PickupEta


def test_faust_outputs_match_and_failing_peer_does_not_abort_the_comparison(apache_kafka, prefix):
    faust_peers = [replace(PEERS[name], requirements=()) for name in ("faust-take", "faust-each")]
    with open_environment(apache_kafka) as environment:
        results = run_comparison(
            environment,
            [Peer("broken", "missing", ()), *faust_peers],
            event_count=2000,
            courier_count=50,
            round_count=1,
            timeout_s=300,
            prefix=prefix,
        )
    assert list(results.failures) == ["broken"], results.failures
    assert list(results.trials) == [
        CURBCAST_TITLE,
        RELEASE_TITLE,
        *(peer.title for peer in faust_peers),
        BASELINE_TITLE,
    ]
    report = format_comparison(results)
    assert all(f"| {title} | 2,000 |" in report for title in results.trials)
    assert "No module named benchmarks.peers.programs.missing" in report


@pytest.fixture
def expected_outputs():
    promise = PickupEta(
        id="promise:o1",
        model="fallback",
        kind="promise",
        order_id="o1",
        courier_id="c1",
        ts=1,
        eta_s=2,
        low_s=1,
        high_s=3,
        open_orders=0,
    )
    courier = b'{"courier_id":"c1","ts":1,"lat":52.5,"lng":13.4,"orders":[]}'
    return JobOutputs.from_records({("od:0", "a|b"): 3}, [courier], [promise])


@pytest.mark.parametrize("name", ["OD counters", "couriers", "promises"])
def test_missing_changed_or_extra_output_is_detected(name, expected_outputs):
    missing = deepcopy(expected_outputs)
    changed = deepcopy(expected_outputs)
    extra = deepcopy(expected_outputs)
    key, _ = missing.exact_values[name].popitem()
    changed.exact_values[name][key] = "other"
    extra.exact_values[name][key * 2] = "more"
    for results in (missing, changed, extra):
        (difference,) = results.find_differences(expected_outputs)
        assert difference.startswith("1 of") and name in difference
