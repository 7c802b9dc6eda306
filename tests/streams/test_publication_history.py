"""Which predictions an engine returns, and which it stores, while it processes events again."""

import msgspec
import pytest
from msgspec.structs import replace

from curbcast.models.pickup.spec import SPEC
from curbcast.schemas.events import OrderEvent, Ping
from curbcast.schemas.settings import DAY, MINUTE
from curbcast.streams.publication_history import PublicationHistory, TopicHistory
from tests.harness.engine_harness import EngineHarness
from tests.harness.event_generator import START_MS


def make_assignment(order_id, minute):
    timestamp_ms = START_MS + minute * MINUTE
    return OrderEvent(type="assigned", order_id=order_id, courier_id=order_id, ts=timestamp_ms, lat=52.5, lng=13.4)


ASSIGNMENTS = [make_assignment(order_id, minute) for minute, order_id in enumerate("abc")]


@pytest.fixture(scope="module")
def published():
    """The promises for `ASSIGNMENTS`, with a value that no replay computes."""
    harness = EngineHarness([SPEC.name])
    harness.process_events(ASSIGNMENTS)
    return [replace(record, eta_s=1409.0) for record in harness.predictions[SPEC.name]]


def replay_events(records, replayed_events, new_events=(), is_complete=True):
    """Return a harness that has processed both lists of events, with `records` in the output topic."""
    values = [b"not a prediction", None, *map(msgspec.json.encode, records)]
    history = PublicationHistory({SPEC.name: TopicHistory(SPEC, values, keeps_values=True, is_complete=is_complete)})
    history.start_batch([event.ts for event in replayed_events], [event.ts for event in new_events])
    harness = EngineHarness([SPEC.name])
    harness.engine.publication_history = history
    harness.process_events([*replayed_events, *new_events])
    return harness


def get_returned_ids(harness):
    return [record.id for record in harness.predictions[SPEC.name]]


def test_first_published_promise_is_stored_and_no_old_update_is_returned(published):
    repeat = replace(published[0], eta_s=229.0)
    old_ping = Ping("a", START_MS + 3 * MINUTE, 52.55, 13.4)
    harness = replay_events([*published, repeat], [*ASSIGNMENTS, old_ping], [make_assignment("d", 4)])
    assert get_returned_ids(harness) == ["promise:d"]
    assert harness.diagnostic_counts["predictions not published again"] == 4
    assert [harness.read_json(f"order:{order_id}")["promise"]["eta_s"] for order_id in "abc"] == [1409] * 3


def test_promise_that_a_complete_topic_lacks_is_returned(published):
    assert get_returned_ids(replay_events(published[1:], ASSIGNMENTS)) == ["promise:a"]


def test_deleted_promise_is_null_but_that_of_a_late_new_event_is_returned(published):
    harness = replay_events(published[2:], ASSIGNMENTS[::2], new_events=ASSIGNMENTS[1:2], is_complete=False)
    assert get_returned_ids(harness) == ["promise:b"]
    assert harness.read_json("order:a")["promise"] is None


def test_new_order_is_published_although_an_older_order_had_its_prediction_id(published):
    older_promise = replace(published[0], ts=START_MS - 40 * DAY)
    harness = replay_events([older_promise], [], new_events=ASSIGNMENTS[:1])
    assert get_returned_ids(harness) == ["promise:a"]
    assert harness.read_json("order:a")["promise"]["ts"] == START_MS


def test_renumbered_order_keeps_its_own_published_promise(published):
    records = [replace(published[0], ts=START_MS - 9 * DAY, eta_s=229.0), replace(published[0], id="promise#2:a")]
    harness = replay_events(records, ASSIGNMENTS[:1])
    assert not get_returned_ids(harness)
    assert harness.read_json("order:a")["promise"]["eta_s"] == 1409


def test_promise_for_a_much_later_assignment_of_the_same_order_is_kept(published):
    harness = replay_events([replace(published[0], ts=START_MS + DAY)], ASSIGNMENTS[:1])
    assert not get_returned_ids(harness)
    assert harness.read_json("order:a")["promise"]["eta_s"] == 1409


def test_timer_follows_the_published_eta(published):
    harness = replay_events(published, ASSIGNMENTS)
    harness.process_events(watermark_ms=START_MS + 23 * MINUTE)
    assert not get_returned_ids(harness)
    harness.process_events(watermark_ms=START_MS + 24 * MINUTE)
    assert [record.order_id for record in harness.predictions[SPEC.name]] == ["a"]
