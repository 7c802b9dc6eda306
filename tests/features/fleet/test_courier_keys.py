"""The rewrite of the couriers' online store keys after a restore."""

from curbcast.features.fleet import courier_keys
from curbcast.schemas.events import OrderEvent, Ping
from tests.harness.engine_harness import EngineHarness
from tests.harness.event_generator import START_MS

COURIER_IDS = [f"courier\n{index}\u2028" for index in range(10)]


def start_fleet_and_restore_without_keys(monkeypatch):
    """Return a restored harness whose online store is empty, and the keys that it had before."""
    monkeypatch.setattr(courier_keys, "_DEFERRED_COURIERS_PER_CHECKPOINT", 4)
    harness = EngineHarness(["trip-eta"])
    pings = [Ping(courier_id, START_MS, 41.88, -87.75) for courier_id in COURIER_IDS[1:]]
    orders = [
        OrderEvent("assigned", f"order-{courier_id}", START_MS, courier_id, 41.9, -87.7) for courier_id in COURIER_IDS
    ]
    harness.process_events(pings + orders)
    expected_keys = select_courier_keys(harness)
    harness.online_keys.clear()
    harness.restart_engine()
    return harness, expected_keys


def select_courier_keys(harness):
    return {
        key: value for key, value in harness.online_keys.items() if key.startswith(("courier:", "loads", "positions"))
    }


def test_restore_rewrites_every_key_over_several_checkpoints(monkeypatch):
    harness, expected_keys = start_fleet_and_restore_without_keys(monkeypatch)
    progress = []
    for _ in range(4):
        harness.write_checkpoint()
        progress.append((len(harness.online_store_updates.strings), harness.online_store_updates.is_incomplete))
        assert "tracks" not in harness.written_bytes
    assert progress == [(4, True), (4, True), (2, False), (0, False)]
    assert select_courier_keys(harness) == expected_keys
    assert harness.read_json(f"courier:{COURIER_IDS[0]}")["lat"] is None
    assert harness.online_keys["positions"] == dict.fromkeys(COURIER_IDS[1:], (41.88, -87.75))


def test_ping_before_the_rewrite_keeps_the_open_orders(monkeypatch):
    harness, _ = start_fleet_and_restore_without_keys(monkeypatch)
    harness.process_events([Ping(courier_id, START_MS + 1000, 41.88, -87.75) for courier_id in COURIER_IDS])
    for courier_id in COURIER_IDS:
        (order,) = harness.read_json(f"courier:{courier_id}")["orders"]
        assert order["order_id"] == f"order-{courier_id}"
