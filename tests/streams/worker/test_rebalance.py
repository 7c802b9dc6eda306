"""Workers that join and leave while events arrive, on Apache Kafka and Redis."""

from itertools import batched

from tests.harness.deployment import wait_until
from tests.harness.event_generator import generate_events


def test_workers_keep_their_state_while_shards_move_in_both_directions(deployment):
    events = generate_events(3, 3000, courier_count=30, ping_fraction=0.5)
    chunks = batched(events[500:], 20, strict=False)

    def send_events_until_assigned(expected_shards):
        def send_chunk_and_get_shards():
            deployment.send_events(next(chunks, ()), key_strategy="random")
            return deployment.get_assigned_shards()

        wait_until(send_chunk_and_get_shards, expected_shards)

    first_worker = deployment.start_worker()
    wait_until(deployment.get_assigned_shards, [[0, 1, 2, 3]])
    deployment.send_events(events[:500])
    deployment.wait_for_end_offsets()
    second_worker = deployment.start_worker()
    send_events_until_assigned([[0, 1], [2, 3]])
    assert "kept the broadcast state; loaded shards: none" in first_worker.read_log_tail()
    assert "kept the broadcast state; loaded shards: 2, 3" in second_worker.read_log_tail()
    second_worker.stop()
    deployment.workers.remove(second_worker)
    send_events_until_assigned([[0, 1, 2, 3]])
    assert "kept the broadcast state; loaded shards: 2, 3" in first_worker.read_log_tail()
    deployment.send_events([event for chunk in chunks for event in chunk])
    deployment.assert_no_data_loss(events)
