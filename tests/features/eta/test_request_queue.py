"""The queue of ETA requests, and the operations on its columns, against lists of events."""

import random

import numpy as np
import pytest

from curbcast.features.eta.columns import ColumnLayout
from curbcast.features.eta.request_queue import RELATED_COUNT, EtaRequestQueue, append_request
from curbcast.features.eta.requests import concatenate_events
from curbcast.features.operator import Label, PredictionRequest
from tests.harness.eta_events import list_events

LAYOUT = ColumnLayout(["number"])


def fill_queue(queue, rng, event_count):
    """Add random events, and return them. A request's related rows repeat its number, modulo 4 times."""
    events = []
    for _ in range(event_count):
        key = str(rng.randrange(20))
        number = rng.randrange(1, 10**6)
        if rng.random() < 0.3:
            events.append(Label(key, number, rng.choice([number, None])))
            queue.add_label(key, number, events[-1].value)
            continue
        events.append(PredictionRequest(key, number, {"number": number}))
        queue.reserve(1, number % 4)
        index = queue.add_request(key, number, 0, [number])
        start = queue.counts[RELATED_COUNT]
        queue.related[start : start + number % 4] = number
        queue.rows[["related_start", "related_count"]][index] = (start, number % 4)
        queue.counts[RELATED_COUNT] += number % 4
    return events


def assert_related_rows_match(requests):
    for ts, start, count in requests.rows[["ts", "related_start", "related_count"]].tolist():
        assert requests.related[start : start + count, 0].tolist() == [ts] * (ts % 4)


@pytest.mark.parametrize("seed", range(5))
def test_events_keep_their_order_when_concatenated_split_and_filtered(seed):
    rng = random.Random(seed)
    queue = EtaRequestQueue(LAYOUT, related_width=1)
    expected = []
    batches = []
    for event_count in rng.sample([0, 1, 2, 30, 300], 5):
        expected += fill_queue(queue, rng, event_count)
        batches += queue.take_events()
    assert not queue
    assert list_events(batches) == expected
    events = concatenate_events(batches)
    chunks = events.split_chunks(rng.choice([1, 7, 64]))
    assert list_events(chunks) == expected
    is_kept = events.requests["number"] % 3 == 0
    filtered = events.replace_requests(events.requests.select_rows(is_kept), events.compute_ranks()[0][is_kept])
    assert list_events([filtered]) == [event for event in expected if isinstance(event, Label) or event.ts % 3 == 0]
    for batch in (*chunks, filtered):
        assert_related_rows_match(batch.requests)


def test_released_entity_is_reused_only_after_its_requests_are_taken():
    queue = EtaRequestQueue(LAYOUT)
    entity = queue.register_entity("a", "attributes of a")
    queue.values[append_request(queue.rows, queue.counts, entity, ts=1, shard=0, kind=1)] = np.nan
    queue.release_entity(entity)
    assert queue.register_entity("b") != entity
    [events] = queue.take_events()
    assert queue.register_entity("c") == entity
    assert (events.requests.keys, events.requests.attributes) == (["a"], ["attributes of a"])
