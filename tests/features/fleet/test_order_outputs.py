"""The order lifecycle through the engine: predictions, online store keys, retention and arrival order."""

import json
import random
from collections import defaultdict

import msgspec
import pytest

from curbcast.cli import main
from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.features.operator import Label
from curbcast.features.state.ownership import ShardOwnership
from curbcast.schemas.batch import ReplayMode
from curbcast.schemas.events import OrderEvent, Ping
from curbcast.schemas.settings import DAY, HOUR, MINUTE
from tests.harness.engine_harness import EngineHarness, InMemoryStore
from tests.harness.eta_events import list_events
from tests.harness.order_generator import generate_order_events
from tests.harness.reference_model import build_actual_state, compute_expected_state, diff_states
from tests.harness.reference_orders import compute_prediction_ids

START_MS = 1_709_280_000_000
TASK_NAMES = ["pickup-eta", "parking"]


def make_assignment(offset_ms, courier_id, order_id="o", **fields):
    return OrderEvent("assigned", order_id, START_MS + offset_ms, courier_id, 52.5, 13.4, **fields)


def make_event(event_type, offset_ms, courier_id=None):
    return OrderEvent(event_type, "o", START_MS + offset_ms, courier_id)


def run_engine(*events):
    harness = EngineHarness(TASK_NAMES)
    harness.process_in_arrival_order(events)
    return harness


def list_etas(harness, order_id="o"):
    """Return the ETAs of `order_id` that events caused."""
    etas = harness.predictions["pickup-eta"]
    return [eta for eta in etas if eta.order_id == order_id and ":timer:" not in eta.id]


def list_open_order_ids(harness, courier_id):
    return [order["order_id"] for order in harness.read_json(f"courier:{courier_id}")["orders"]]


def create_workers(worker_count):
    """Return workers that share a store. Worker `n` owns the couriers whose id ends in `n` modulo `worker_count`."""
    store = InMemoryStore()
    ownerships = [
        ShardOwnership(frozenset({shard}), worker_count, lambda key: int(key[-1]) % worker_count)
        for shard in range(worker_count)
    ]
    return [EngineHarness(TASK_NAMES, ownership=ownership, store=store) for ownership in ownerships]


@pytest.mark.parametrize("event_type", ["cancelled", "unassigned"])
def test_next_courier_gets_update_after_release(event_type):
    harness = run_engine(make_assignment(0, "c1"), make_event(event_type, MINUTE, "c1"))
    harness.process_events([Ping("c1", START_MS + 30 * MINUTE, 52.5, 13.41)])
    assert (harness.read_json("order:o")["status"], list_open_order_ids(harness, "c1")) == (event_type, [])
    harness.process_events([make_assignment(31 * MINUTE, "c2")])
    etas = harness.predictions["pickup-eta"]
    assert [(eta.kind, eta.courier_id) for eta in etas] == [("promise", "c1"), ("update", "c2")]
    order = harness.read_json("order:o")
    assert (order["status"], order["promise"]["ts"], order["latest"]["ts"]) == ("assigned", START_MS, etas[1].ts)


def test_unassigned_order_has_no_courier_and_no_eta():
    order = run_engine(make_assignment(0, "c1"), make_event("unassigned", MINUTE)).read_json("order:o")
    assert (order["courier_id"], order["latest"], order["promise"]["ts"]) == (None, None, START_MS)


@pytest.mark.parametrize("fields", [{}, {"current_eta_s": 1500}, {"route_eta_s": 1500}])
def test_arrival_shortens_eta(fields):
    ping = Ping("c1", START_MS, 52.55, 13.4)
    harness = run_engine(ping, make_assignment(0, "c1", **fields), make_event("arrived", MINUTE // 2))
    promise, update = list_etas(harness)
    assert update.eta_s < promise.eta_s / 4
    order = harness.read_json("order:o")
    assert (order["status"], order["arrived_at"]) == ("assigned", update.ts)


@pytest.mark.parametrize("field", ["current_eta_s", "route_eta_s"])
def test_only_changed_own_eta_causes_update(field):
    events = [make_assignment(index, "c1", **{field: value}) for index, value in enumerate((300, 300, 2400))]
    assert [eta.ts - START_MS for eta in list_etas(run_engine(*events))] == [0, 2]


def test_resend_is_counted_and_leaves_order_finished():
    resend = make_assignment(30 * MINUTE, "c2")
    harness = run_engine(make_assignment(0, "c1"), make_event("picked_up", MINUTE), resend, resend)
    order = harness.read_json("order:o")
    assert (order["courier_id"], order["status"], order["picked_up_at"]) == ("c1", "picked_up", START_MS + MINUTE)
    assert (len(list_etas(harness)), harness.diagnostic_counts["resent assignments of finished orders"]) == (1, 1)


def test_reused_id_gets_own_predictions_labels_and_key_also_after_expiry():
    offsets_ms = [day * DAY for day in (0, 1, 2, 3, 4, 18)]
    events = [event for ms in offsets_ms for event in (make_assignment(ms, "c1"), make_event("picked_up", ms + MINUTE))]
    harness = EngineHarness(TASK_NAMES)
    for event in events:
        harness.process_events([event])
        harness.restart_engine()
        assert harness.read_json("order:o")["promise"]["ts"] == harness.read_json("order:o")["assigned_at"]
        assert len(harness.context.fleet.orders["o"].history or ()) <= 6
    harness.process_in_arrival_order(events)
    suffixes = ["", *(f"#{number}" for number in range(2, 7))]
    expected_ids = [f"promise{suffix}:o" for suffix in suffixes]
    assert [eta.id for eta in list_etas(harness)] == expected_ids
    assert [record.id for record in harness.predictions["parking"]] == [f"parking{suffix}:o" for suffix in suffixes]
    labels = [event for event in list_events(harness.scoring_events["pickup-eta"]) if isinstance(event, Label)]
    assert [label.key for label in labels] == [f"o{suffix}" for suffix in suffixes]
    outputs = harness.process_events(events[:-2], watermark_ms=0, replay_mode=ReplayMode.EMIT_ONLY)
    assert {eta.id for eta in outputs.predictions["pickup-etas"]} == set(expected_ids[:-1])


def test_lagging_worker_does_not_expire_key_of_later_order():
    events = [make_assignment(0, "c0"), make_event("picked_up", MINUTE), make_assignment(5 * DAY, "c1")]
    lagging, leading = create_workers(2)
    leading.process_in_arrival_order(events)
    lagging.process_in_arrival_order(events)
    assert lagging.read_json("order:o")["promise"]["ts"] == START_MS + 5 * DAY


def test_scheduled_order_is_kept_until_after_its_deadline():
    harness = run_engine(make_assignment(0, "c1", pickup_by=START_MS + 75 * HOUR))
    harness.process_events([Ping("other", START_MS + 73 * HOUR, 52.5, 13.4)])
    harness.process_events([Ping("c1", START_MS + 74 * HOUR, 52.5, 13.4)])
    assert [eta.kind for eta in list_etas(harness)] == ["promise", "update"]
    harness.process_events([Ping("other", START_MS + 122 * HOUR, 52.5, 13.4)])
    assert list_open_order_ids(harness, "c1") == ["o"]
    harness.process_events([Ping("other", START_MS + 124 * HOUR, 52.5, 13.4)])
    assert "order:o" not in harness.online_keys


def test_placeholder_deadline_does_not_extend_retention():
    harness = run_engine(
        make_assignment(0, "c1", deliver_by=START_MS + 9999 * DAY), Ping("c", START_MS + 3 * DAY, 1, 1)
    )
    assert "order:o" not in harness.online_keys


@pytest.mark.parametrize("options", [[], [f"--models={DEMO_MODELS_DIRECTORY}"]])
def test_backtest_promises_scheduled_orders_near_their_deadlines(options, tmp_path):
    leads_s = [hours * 3600 for hours in (8, 30, 75, 240)]
    rows = [f"o{lead_s},c{lead_s},{START_MS},41.88,-87.75,{START_MS + lead_s * 1000}" for lead_s in leads_s]
    path = tmp_path / "orders.csv"
    path.write_text("\n".join(["order_id,courier_id,assigned_at,lat,lng,pickup_by", *rows]))
    assert main(["backtest", f"--orders={path}", f"--out={tmp_path / 'out'}", "--predict=pickup-eta", *options]) == 0
    etas = [json.loads(line) for line in (tmp_path / "out" / "pickup-etas.jsonl").read_text().splitlines()]
    assert {eta["model"] != "fallback" for eta in etas} == {bool(options)}
    assert sorted(eta["eta_s"] for eta in etas) == pytest.approx(leads_s, abs=900)


def test_backfilled_order_gets_promise_but_is_not_load():
    backfill = [make_assignment(-30 * DAY + index, "c1", f"old{index}") for index in range(3)]
    scheduled = make_assignment(-3 * DAY, "c2", "scheduled", pickup_by=START_MS + HOUR)
    ping = Ping("c1", START_MS, 52.51, 13.4)
    harness = run_engine(ping, *backfill, scheduled, make_assignment(MINUTE, "c1"))
    assert [eta.id for eta in list_etas(harness, "old0")] == ["promise:old0"]
    assert (list_open_order_ids(harness, "c1"), list_open_order_ids(harness, "c2")) == (["o"], ["scheduled"])
    assert list_etas(harness) == list_etas(run_engine(ping, make_assignment(MINUTE, "c1")))


def test_erased_former_courier_is_removed_and_cannot_cancel_order():
    events = [make_assignment(0, "gone"), make_assignment(1, "c2"), make_event("cancelled", 2, "gone")]
    harness = run_engine(*events)
    harness.erase_courier("gone", START_MS + MINUTE)
    harness.process_in_arrival_order(events)
    assert harness.read_json("order:o")["status"] == "assigned"
    assert "gone" not in repr([harness.store.rows, harness.online_keys])


@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize(("offset_ms", "expected_id_prefix"), [(HOUR, "update:"), (3 * DAY, "promise#2:")])
def test_next_courier_of_erased_unfinished_order_gets_eta_with_new_id(is_cancelled, offset_ms, expected_id_prefix):
    harness = run_engine(make_assignment(0, "c1"), *[make_event("cancelled", MINUTE)] * is_cancelled)
    harness.erase_courier("c1", START_MS + 2 * MINUTE)
    harness.restart_engine()
    harness.process_events([make_assignment(offset_ms, "c2")])
    (eta,) = [eta for eta in list_etas(harness) if eta.id != "promise:o"]
    assert eta.id.startswith(expected_id_prefix)
    assert eta.courier_id == "c2"
    assert list_open_order_ids(harness, "c2") == ["o"]


def test_id_of_erased_order_gets_new_promise_id_when_reused():
    harness = run_engine(make_assignment(0, "gone"), make_event("picked_up", MINUTE))
    harness.erase_courier("gone", START_MS + HOUR)
    harness.process_events([make_assignment(DAY, "c2")])
    assert [eta.id for eta in list_etas(harness)] == ["promise:o", "promise#2:o"]


@pytest.mark.parametrize("seed", range(12))
def test_facts_and_promise_ids_match_reference_model_in_any_arrival_order(seed):
    """Each worker receives its own permutation, with duplicates, and the workers interleave at random."""
    rng = random.Random(seed)

    def sample_location(_, prefix):
        return {f"{prefix}lat": 52.5 + rng.random() / 100, f"{prefix}lng": 13.4}

    courier_ids = [f"c{index}" for index in range(5)]
    events = [
        ("order-events", event)
        for index in range(20)
        for event in generate_order_events(rng, f"o{index}", START_MS, START_MS + DAY, courier_ids, sample_location)
    ]
    decoded_events = [msgspec.convert(event, OrderEvent) for _, event in events]
    workers = create_workers(1 + seed % 3)
    deliveries = [(worker, event) for worker in workers for event in decoded_events + decoded_events[::5]]
    for worker, event in rng.sample(deliveries, len(deliveries)):
        worker.process_events([event], watermark_ms=START_MS)

    def read_values(kind):
        return [json.loads(value) for key, value in workers[0].online_keys.items() if key.startswith(f"{kind}:")]

    actual = build_actual_state(read_values("courier"), read_values("order"), od_counts={}, pinged_courier_ids=())
    assert not diff_states(actual, compute_expected_state(events))
    assert all(order["promise"] for order in read_values("order"))
    for task_name, kind in zip(TASK_NAMES, ("promise", "parking"), strict=True):
        prediction_ids = defaultdict(set)
        for record in (record for worker in workers for record in worker.predictions[task_name]):
            if record.id.startswith(kind):
                prediction_ids[record.order_id].add(record.id)
        assert prediction_ids == compute_prediction_ids(events, kind)


@pytest.mark.parametrize("step", [1, -1], ids=["backfill first", "backfill last"])
def test_backfill_is_not_load_before_the_watermark_has_started(step):
    harness = EngineHarness(["pickup-eta"])
    events = [make_assignment(-30 * DAY, "c1", "old"), make_assignment(0, "c1", "current")][::step]
    for event in [*events, make_assignment(MINUTE, "c1", "next")]:
        harness.process_events([event], watermark_ms=0)
    promises = {eta.order_id: eta for eta in harness.predictions["pickup-eta"] if eta.kind == "promise"}
    assert [promises[order_id].open_orders for order_id in ("current", "next")] == [0, 1]
