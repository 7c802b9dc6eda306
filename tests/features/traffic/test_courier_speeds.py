"""Courier speed features: sampling, throttling, and equal results for any sharding and after restarts."""

import random
from math import log
from zlib import crc32

import pytest

from curbcast.features.geo import METERS_PER_DEGREE
from curbcast.features.state.ownership import ShardOwnership
from curbcast.features.traffic.courier_speeds import CITYWIDE_KEY, CourierSpeedFeatures
from curbcast.features.traffic.speed_sampling import hash_ping
from curbcast.schemas.events import Ping
from curbcast.schemas.settings import HOUR, MINUTE, SECOND
from tests.harness.engine_harness import EngineHarness

START_MS = 1_717_398_000_000
END_MS = START_MS + 3 * HOUR
SHARD_COUNT = 3


def make_driving_pings(speed_mps, start_ms=START_MS, end_ms=END_MS, interval_s=30, courier_count=12):
    """Return the pings of couriers who drive north on parallel roads."""
    return [
        Ping(f"c{index}", ts, 52.505 + (ts - start_ms) / SECOND * speed_mps / METERS_PER_DEGREE, 13.405 + index / 500)
        for index in range(courier_count)
        for ts in range(start_ms + index, end_ms, interval_s * SECOND)
    ]


def create_harness(shards=None):
    ownership = shards and ShardOwnership(frozenset(shards), SHARD_COUNT, lambda key: crc32(key.encode()) % SHARD_COUNT)
    return EngineHarness(["trip-eta"], ownership=ownership)


def count_sample_starts(harness, pings, end_ms, batch_ms):
    """Process `pings` in batches of `batch_ms`, and return how many rows of sample starts the batches changed."""
    changed_count = 0
    for start_ms in range(START_MS, end_ms, batch_ms):
        batch_pings = [ping for ping in pings if start_ms <= ping.ts < start_ms + batch_ms]
        harness.process_events(batch_pings, start_ms + batch_ms, checkpoint=False)
        table = harness.tables["speed-anchors"]
        changed_count += table.rows["is_used"][table.list_dirty_slots()].sum()
        harness.write_checkpoint()
    return changed_count


def process_with_restarts(harness, pings, end_ms, batch_ms):
    for start_ms in range(START_MS, end_ms, batch_ms):
        batch_end_ms = start_ms + batch_ms
        harness.process_events([ping for ping in pings if start_ms <= ping.ts < batch_end_ms], batch_end_ms)
        harness.restart_engine()


@pytest.mark.parametrize("interval_s", [10, 200])
def test_slowdown_is_detected_without_reported_speeds(interval_s):
    harness = create_harness()
    speeds = harness.context.get_operator(CourierSpeedFeatures)
    harness.process_events(make_driving_pings(10, interval_s=interval_s))
    assert speeds.get_log_speed_ratio(CITYWIDE_KEY, END_MS) == pytest.approx(0, abs=0.01)
    slowdown_end_ms = END_MS + HOUR + 20 * MINUTE
    harness.process_events(make_driving_pings(5, END_MS + HOUR, slowdown_end_ms, interval_s))
    assert log(0.5) < speeds.get_log_speed_ratio(CITYWIDE_KEY, slowdown_end_ms) < -0.4


def test_walking_speed_is_not_sampled():
    harness = create_harness()
    harness.process_events(make_driving_pings(1.2))
    assert harness.tables["speeds"] == {}


def test_one_ping_per_sample_interval_starts_a_sample():
    end_ms = START_MS + 20 * MINUTE
    pings = make_driving_pings(10, end_ms=end_ms, interval_s=1, courier_count=1)
    assert count_sample_starts(create_harness(), pings, end_ms, batch_ms=30 * SECOND) == 10


def test_ping_hash_is_the_crc_of_the_formatted_ping():
    rng = random.Random(1)
    # A seventh decimal of 5 makes the rounding depend on the binary value, and k / 128 is an exact tie.
    sums = [rng.randrange(-270_000_000, 270_000_000) / 1e6 + rng.choice([0, 5e-7, 3e-8]) for _ in range(2000)]
    for coordinate_sum in [*sums, *(round(value, 7) for value in sums), 0.0, -1e-9, 0.9999999, 1 / 128, 3 / 128]:
        ts = rng.randrange(1, 2 * START_MS)
        assert hash_ping(ts, coordinate_sum) == crc32(b"%d %f" % (ts, coordinate_sum))


def test_large_fleet_is_throttled_identically_across_restarts():
    end_ms = START_MS + HOUR
    pings = make_driving_pings(7, end_ms=end_ms, interval_s=120, courier_count=800)
    uninterrupted = create_harness()
    assert 0.1 < count_sample_starts(uninterrupted, pings, end_ms, batch_ms=2 * MINUTE) / len(pings) < 0.5
    restarted = create_harness()
    process_with_restarts(restarted, pings, end_ms, batch_ms=15 * MINUTE)
    assert restarted.tables["speeds"] == uninterrupted.tables["speeds"]


def test_sums_are_identical_with_several_shards_and_restarts():
    pings = make_driving_pings(7)
    unsharded = create_harness()
    unsharded.process_events(pings, END_MS)
    sharded = create_harness(shards={0, 1, 2})
    process_with_restarts(sharded, pings, END_MS, batch_ms=450 * SECOND)
    assert sharded.tables["speeds"] == unsharded.tables["speeds"] != {}


def test_repeated_broadcast_is_applied_once():
    sender = create_harness(shards={0, 1})
    receiver = create_harness(shards={2})
    sender.process_events(make_driving_pings(7))
    for update in sender.broadcast_updates + sender.broadcast_updates[-40:]:
        receiver.process_events([update], watermark_ms=0)
    assert receiver.tables["speeds"] == sender.tables["speeds"] != {}


def test_erasure_removes_couriers_sample_start():
    harness = create_harness()
    harness.process_events(make_driving_pings(7, courier_count=2))
    harness.erase_courier("c0", END_MS)
    assert [key for _, key in harness.store.rows["speed-anchors"]] == ["c1"]
