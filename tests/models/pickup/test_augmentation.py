"""Synthetic updates and masked copies of pickup requests."""

import numpy as np
import pytest

from curbcast.features.eta.requests import concatenate_events
from curbcast.features.eta.snapshots import ORDER_LAYOUT
from curbcast.models.order_eta.augmentation import AUGMENTED_ROW_SHARD, add_masked_requests, add_synthetic_updates
from curbcast.models.pickup.trainer import TRAINER_CONFIG
from curbcast.schemas.settings import MINUTE
from tests.harness.engine_harness import build_batch
from tests.harness.eta_events import list_events
from tests.models.pickup.helpers import (
    TASK_NAME,
    create_harness,
    make_assigned_event,
    make_outcome_event,
    to_timestamp_ms,
)

ORDER_COUNT = 200
PICKUP_S = 720


def collect_batches(courier_count):
    """Return the promises of `ORDER_COUNT` orders as one batch, and their labels as another."""
    engine = create_harness(refresh="off").engine
    fields = {"pickup_by": to_timestamp_ms(900), "current_eta_s": 500}
    order_ids = list(map(str, range(ORDER_COUNT)))
    assignments = [make_assigned_event(key, 0, f"c{int(key) % courier_count}", **fields) for key in order_ids]
    pickups = [make_outcome_event("picked_up", key, PICKUP_S) for key in order_ids]
    return [engine.apply_batch(build_batch(events))[TASK_NAME][0] for events in (assignments, pickups)]


@pytest.mark.parametrize("is_merged", [False, True])
def test_synthetic_updates_fill_the_gap_before_each_label(is_merged):
    batches = collect_batches(courier_count=ORDER_COUNT)
    inputs = [concatenate_events(batches)] if is_merged else batches
    augmented = concatenate_events(list(add_synthetic_updates(inputs, np.random.default_rng(0))))
    updates = augmented.requests.select_rows(augmented.requests.rows["shard"] == AUGMENTED_ROW_SHARD)
    assert (updates.rows["kind"] == 1).all()
    assert (updates["now"] == updates.rows["ts"]).all()
    assert to_timestamp_ms(0) + MINUTE <= updates["now"].min() < updates["now"].max() < to_timestamp_ms(PICKUP_S)
    events = list_events([augmented])
    for key in map(str, range(ORDER_COUNT)):
        event_types = [type(event).__name__ for event in events if event.key == key]
        assert event_types == ["PredictionRequest"] * 4 + ["Label"]


def test_masked_copies_lack_a_field_in_every_order_and_leave_the_originals_unchanged():
    promises, _ = collect_batches(courier_count=ORDER_COUNT // 4)
    [augmented] = add_masked_requests([promises], TRAINER_CONFIG.optional_column_groups, np.random.default_rng(0))
    is_copy = augmented.requests.rows["shard"] == AUGMENTED_ROW_SHARD
    originals = augmented.requests.select_rows(~is_copy)
    np.testing.assert_array_equal(originals.values, promises.requests.values)
    np.testing.assert_array_equal(originals.related, promises.requests.select_rows(np.arange(ORDER_COUNT)).related)
    copies = augmented.requests.select_rows(is_copy)
    assert 0.4 < np.isnan(copies["current_eta_at"]).sum() / ORDER_COUNT < 0.7
    lacks_deadline = np.isnan(copies["pickup_by"]).repeat(copies.rows["related_count"])
    assert 0 < lacks_deadline.sum() < len(lacks_deadline)
    assert (np.isnan(copies.related[:, ORDER_LAYOUT.index["pickup_by"]]) == lacks_deadline).all()
