"""Runs a command with injected faults: `python -m tests.harness.fault_injection FAULTS worker ...`.

FAULTS is a list of this module's functions, joined by `+`. Each can have arguments after colons.
"""

import gc
import itertools
import os
import signal
import sys
import time
from pkgutil import resolve_name
from typing import NamedTuple

from curbcast.cli import limit_numeric_threads, main

BATCH_PROCESSOR = "curbcast.streams.worker.batch_processor:BatchProcessor"
CHECKPOINT_STORE = "curbcast.streams.checkpoint.redis_store:RedisCheckpointStore"
KAFKA_SINK = "curbcast.streams.kafka.sink:KafkaSink"
STREAM_TASK = "curbcast.streams.worker.stream_task:StreamTask"


class CrashPoint(NamedTuple):
    owner: str
    method: str
    # "before" or "after" the call.
    timing: str


CRASH_POINTS = {
    "read": CrashPoint(BATCH_PROCESSOR, "process_batch", "before"),
    "scored": CrashPoint(KAFKA_SINK, "publish_predictions", "before"),
    "published": CrashPoint(KAFKA_SINK, "publish_predictions", "after"),
    "taken": CrashPoint(KAFKA_SINK, "rotate_delivery_tracker", "after"),
    "acknowledged": CrashPoint(CHECKPOINT_STORE, "write_checkpoint", "before"),
    "watched": CrashPoint(CHECKPOINT_STORE, "_check_fences", "after"),
    "written": CrashPoint(CHECKPOINT_STORE, "write_checkpoint", "after"),
}


class InjectedFault(Exception):
    pass


def replace_attribute(owner, name, replacement):
    """Return the original value. Raises `AttributeError` if `owner` has no `name`: the patch would have no effect."""
    target = resolve_name(owner)
    original = getattr(target, name)
    setattr(target, name, replacement)
    return original


def patch_method(owner, name, before=lambda *_: None, after=lambda *_: None):
    """Call `before` and `after`, with the same positional arguments, around each call of the method `name`."""

    def call_with_hooks(*arguments, **options):
        before(*arguments)
        result = original(*arguments, **options)
        after(*arguments)
        return result

    original = replace_attribute(owner, name, call_with_hooks)


def kill_at_step(step, min_event_count):
    """Send SIGKILL at the crash point `step`, the first time that it is reached after `min_event_count` events."""
    crash_point = CRASH_POINTS[step]
    event_count = 0

    def count_events(_processor, batch, _models):
        nonlocal event_count
        event_count += batch.event_count

    def kill_process(*_):
        if event_count >= int(min_event_count):
            os.kill(os.getpid(), signal.SIGKILL)

    patch_method(crash_point.owner, crash_point.method, **{crash_point.timing: kill_process})
    patch_method(BATCH_PROCESSOR, "process_batch", before=count_events)


def send_signal_during_forecast(signal_name):
    def send_signal(processor, *_):
        if processor._engine.pending_predictions:
            os.kill(os.getpid(), signal.Signals[signal_name])

    patch_method(BATCH_PROCESSOR, "process_batch", after=send_signal)


def block_event_loop(duration_s):
    """Block the event loop for `duration_s` in the first batch with events, and log how fresh the topic check is."""
    is_first_batch = True

    def sleep_in_batch(task, batch):
        nonlocal is_first_batch
        if batch.event_count and is_first_batch:
            is_first_batch = False
            print("event loop blocked", flush=True)
            time.sleep(float(duration_s))
            is_connected = task._context.topic_monitor.connected_until_s > time.monotonic()
            print(f"event loop released, is_connected={is_connected}", flush=True)

    patch_method(STREAM_TASK, "process_batch", before=sleep_in_batch)


def disable_timer_watchdog():
    """Leave the periodic jobs to the Faust timer alone, whose failure the watchdog would hide."""
    replace_attribute("curbcast.streams.worker.periodic_jobs:TimerWatchdog", "_trigger_late_jobs", lambda _: None)


def log_engine_count():
    """Not a fault: log how many engines are in memory whenever state is about to be restored."""

    def print_count(*_):
        engine_type = resolve_name("curbcast.streams.engine:Engine")
        print(f"engine_count={sum(type(item) is engine_type for item in gc.get_objects())}", flush=True)

    patch_method(CHECKPOINT_STORE, "restore_tables", before=print_count)


def shorten_session_timeout():
    """Not a fault: the group evicts this worker soon after it is killed, which shortens the test."""
    make_consumer = replace_attribute(
        "curbcast.streams.kafka.group_member",
        "make_consumer",
        lambda settings, **options: make_consumer(settings, **options | {"session_timeout_ms": 2000}),
    )


def ignore_published_predictions():
    """Not a fault: a rebuild publishes as a first start does, so that a benchmark can process a backlog repeatedly."""
    empty_history = resolve_name("curbcast.streams.publication_history:PublicationHistory")({})
    replace_attribute("curbcast.streams.worker.stream_task", "find_rolled_back_partitions", lambda *_: {})
    replace_attribute("curbcast.streams.checkpoint.rollback", "_read_history", lambda *_: empty_history)


def shorten_reader_timeout():
    """Not a fault: an unresponsive reader process is replaced soon, which shortens the test."""
    replace_attribute("curbcast.streams.source.reader_process", "_READER_TIMEOUT_S", 8)


def checkpoint_before_each_read():
    """Not a fault: write a checkpoint before each read, so that a kill is certain to follow one."""

    async def checkpoint_and_read(task):
        await task.coordinator.force_checkpoint(timeout_s=60)
        return await read_batch(task)

    read_batch = replace_attribute(STREAM_TASK, "read_batch", checkpoint_and_read)


def raise_once(call_index):
    """Inject a transient fault: the engine raises in the middle of the order event number `call_index`."""
    counter = itertools.count()

    def raise_at_index(*_):
        if next(counter) == int(call_index):
            raise InjectedFault

    patch_method("curbcast.features.fleet.state:FleetState", "store_order", after=raise_at_index)


def inject_poison_records():
    """Fail in scoring for the order `unscorable`, and in the state update for the order or courier `unusable`."""

    def fail_scoring(_task, scoring_events, _models):
        if any("unscorable" in events.requests.keys + events.label_keys for events in scoring_events):
            raise InjectedFault

    def fail_order_event(_processor, event, _replay_mode):
        if event.order_id == "unusable":
            raise InjectedFault

    def fail_ping(_positions, courier_id, *_):
        if courier_id == "unusable":
            raise InjectedFault

    patch_method("curbcast.models.pickup.task:PickupTask", "process_events", before=fail_scoring)
    patch_method("curbcast.features.fleet.orders:OrderProcessor", "apply_event", after=fail_order_event)
    patch_method("curbcast.features.fleet.positions:PositionTable", "add_row", before=fail_ping)


def checkpoint_before_publishing():
    """Break the order that recovery depends on: publish predictions only after their checkpoint is written."""
    calls_before_snapshot = []
    calls_in_snapshot = []

    def defer_call(*arguments):
        calls_before_snapshot.append(arguments)

    def add_calls_to_snapshot(_sink):
        calls_in_snapshot.extend(calls_before_snapshot)
        calls_before_snapshot.clear()

    def publish_deferred_calls(*_):
        for arguments in calls_in_snapshot:
            publish_predictions(*arguments)
        calls_in_snapshot.clear()

    publish_predictions = replace_attribute(KAFKA_SINK, "publish_predictions", defer_call)
    patch_method(KAFKA_SINK, "rotate_delivery_tracker", after=add_calls_to_snapshot)
    patch_method(STREAM_TASK, "_on_checkpoint_written", after=publish_deferred_calls)


if __name__ == "__main__":
    # The patches import numpy before main() can set the thread counts.
    limit_numeric_threads()
    for fault in sys.argv[1].split("+"):
        function_name, *fault_arguments = fault.split(":")
        globals()[function_name](*fault_arguments)
    sys.exit(main(sys.argv[2:]))
