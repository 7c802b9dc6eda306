"""The checks of `zones` and `predict` against a stored state, of this release or of 0.1.0, and against seeds."""

from contextlib import closing

import msgspec
import pytest

from curbcast.schemas.events import RideEvent
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint import worker_settings
from curbcast.streams.checkpoint.redis_store import RedisCheckpointStore
from curbcast.streams.checkpoint.state_metadata import StateMismatch, build_immutable_metadata
from curbcast.streams.checkpoint.worker_settings import WorkerSettingsCheck
from curbcast.streams.seeding import compute_seeds
from curbcast.streams.worker.stats import WorkerStats
from tests.features.demand.harness import MONDAY_MS, make_square, write_zones_file
from tests.harness.engine_harness import EngineHarness, build_batch

REQUEST = RideEvent("r", MONDAY_MS, "requested", 50.5, 10.5, 50.5, 11.5)


@pytest.fixture
def zone_options(tmp_path):
    """Settings by name. Only `original` and `copy` give the same zones."""
    west = ({"zone": "west", "code": "1"}, [make_square(10, 50)])
    east = ({"zone": "east", "code": "2"}, [make_square(11, 50)])
    moved_east = ({"zone": "east"}, [make_square(11.01, 50)])
    original = {"zones": write_zones_file(tmp_path / "original.json", west, east)}
    return {
        "original": original,
        "copy": {"zones": write_zones_file(tmp_path / "copy.json", east, west)},
        "moved": {"zones": write_zones_file(tmp_path / "moved.json", west, moved_east)},
        "other property": original | {"zone_property": "code"},
        "no file": {},
    }


CASES = [
    ("original", "copy", True),
    ("no file", "no file", True),
    ("original", "moved", False),
    ("original", "other property", False),
    ("original", "no file", False),
    ("no file", "original", False),
]


@pytest.mark.parametrize("has_fingerprint", [True, False])
@pytest.mark.parametrize(("stored", "current", "is_accepted"), CASES)
def test_state_needs_the_same_zones(redis_url, prefix, zone_options, stored, current, is_accepted, has_fingerprint):
    settings = Settings(redis=redis_url, prefix=prefix, **zone_options[stored])
    check = WorkerSettingsCheck(Settings(redis=redis_url, prefix=prefix, **zone_options[current]), "worker")
    with closing(RedisCheckpointStore(settings)) as store:
        store.redis.hset(store.metadata_key, mapping=build_immutable_metadata(settings, 1))
        if has_fingerprint:
            WorkerSettingsCheck(settings, "worker").record_settings(store)
        else:
            harness = EngineHarness([], **zone_options[stored])
            harness.process_events([REQUEST])
            store.redis.hset(settings.key("zones"), mapping=harness.online_keys["zones"])
        if is_accepted:
            check.check_before_joining(store)
        else:
            with pytest.raises(StateMismatch, match=r"`zone_property`.*recover --rebuild"):
                check.check_before_joining(store)


@pytest.mark.parametrize(("seeded", "current", "is_accepted"), CASES)
def test_seeds_need_the_same_zones(zone_options, seeded, current, is_accepted):
    seeds = compute_seeds([build_batch([REQUEST])], Settings(predict="od-demand", **zone_options[seeded])).seeds
    harness = EngineHarness([], **zone_options[current])
    harness.apply_seeds(seeds)
    assert (f"od:{MONDAY_MS}" in harness.online_keys) == is_accepted
    assert bool(harness.diagnostic_counts["seeds with other zones"]) != is_accepted


FOUR_MODELS = "od-demand,parking,pickup-eta,trip-eta"
FIVE_MODELS = f"delivery-eta,{FOUR_MODELS}"


@pytest.mark.parametrize(
    ("predict", "running_predict", "stored_predict", "is_accepted"),
    [
        # A worker of 0.1.0, and one that may not write the delivery topic.
        ("all", FOUR_MODELS, None, True),
        ("all", FOUR_MODELS, FIVE_MODELS, True),
        ("all", FOUR_MODELS, FOUR_MODELS, False),
        ("all", "pickup-eta", None, False),
        (FOUR_MODELS, FIVE_MODELS, FIVE_MODELS, False),
    ],
)
def test_default_predict_accepts_worker_without_optional_model(
    redis_url, prefix, monkeypatch, predict, running_predict, stored_predict, is_accepted
):
    monkeypatch.setattr(worker_settings, "WORKER_EXIT_TIMEOUT_S", 0)
    settings = Settings(redis=redis_url, prefix=prefix, predict=predict)
    heartbeat = WorkerStats().build_heartbeat(dict.fromkeys(running_predict.split(","), "fallback"))
    metadata = build_immutable_metadata(settings, 1) | ({"predict": stored_predict} if stored_predict else {})
    check = WorkerSettingsCheck(settings, "new worker")
    with closing(RedisCheckpointStore(settings)) as store:
        store.redis.hset(store.metadata_key, mapping=metadata)
        store.redis.hset(settings.key("workers"), heartbeat.worker, msgspec.json.encode(heartbeat))
        if is_accepted:
            check.check_before_joining(store)
        else:
            with pytest.raises(StateMismatch, match="the running worker"):
                check.check_before_joining(store)
