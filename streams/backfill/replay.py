"""The backfill process: replays history through an engine of its own, which scores and publishes nothing."""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import closing

from curbcast.features.views.backfill import BackfillChunk, export_chunks
from curbcast.features.views.seeds import load_seeded_ranges
from curbcast.features.views.view_operator import ViewOperator
from curbcast.schemas.batch import EventBatch, get_sort_key
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.internal import ErasureRequest
from curbcast.schemas.settings import Settings
from curbcast.streams.backfill.history_range import HistoryRange, find_history_range, list_source_topics
from curbcast.streams.backfill.job import BackfillJob
from curbcast.streams.checkpoint.state_metadata import StateMetadata
from curbcast.streams.engine import Engine
from curbcast.streams.kafka.future_rejections import FutureRejections
from curbcast.streams.kafka.partitioning import build_shard_ownership
from curbcast.streams.source.bounded_fetcher import BoundedFetcher
from curbcast.streams.source.event_time_merger import EventTimeMerger
from curbcast.streams.source.reader import SourceReader
from curbcast.streams.source.wall_clock import get_wall_clock_ms

_NICENESS = 10
_READ_TIMEOUT_S = 0.1


def main() -> None:
    """Read the arguments of `run_job` from stdin, with a list of jobs, and write the list of chunks to stdout."""
    os.nice(_NICENESS)
    worker_pid, settings, metadata, jobs = pickle.load(sys.stdin.buffer)
    try:
        chunks = [chunk for job in jobs for chunk in run_job(settings, metadata, job, worker_pid)]
    except CurbcastError as error:
        sys.exit(str(error))
    pickle.dump(chunks, sys.stdout.buffer)


def run_job(settings: Settings, metadata: StateMetadata, job: BackfillJob, worker_pid: int) -> Iterator[BackfillChunk]:
    """Yield the chunks of `job`. Exit once `worker_pid` is no longer the parent process. Raises `CurbcastError`."""
    engine = Engine(settings, build_shard_ownership([max(job.scope, 0)], metadata.shard_count), task_names=())
    views = engine.context.get_operator(ViewOperator)
    for key, seeded_range in job.seeded_ranges.items():
        views.catalog.seeded_ranges.put_row(key, seeded_range)
    store = views.store
    load_seeded_ranges(store, views.catalog)
    accumulators = [store.accumulators[store.indexes_by_id[coverage.accumulator_id]] for coverage in job.coverages]
    history = find_history_range(settings, metadata, job, accumulators)
    for batch in _read_batches(settings, history, engine):
        if os.getppid() != worker_pid:
            sys.exit("the worker has exited")
        engine.process_batch(batch, {})
        engine.discard_changes()
    for coverage, accumulator in zip(job.coverages, accumulators, strict=True):
        from_ms = max(history.deleted_before_ms.get(topic, 0) for topic in list_source_topics(settings, accumulator))
        yield from export_chunks(views, coverage, from_ms)


def _read_batches(settings: Settings, history: HistoryRange, engine: Engine) -> Iterator[EventBatch]:
    """Yield the events of `history`, and pass its erasures to `engine`."""
    buffers = history.buffers
    if not buffers:
        return
    merger = EventTimeMerger(buffers, settings.interval_ms, watermark_ms=0, max_event_time_ms=0)
    future_rejections = FutureRejections(settings, get_wall_clock_ms, lambda: None)
    with closing(BoundedFetcher(settings, history.end_offsets)) as fetcher:
        reader = SourceReader(settings, fetcher, merger, {}, get_wall_clock_ms, future_rejections)
        while not all(buffer.is_at_end and not buffer.times_ms for buffer in buffers):
            batch = reader.read_batch(_READ_TIMEOUT_S, is_connected=False)
            for record, _ in batch.control_records:
                if isinstance(record, ErasureRequest):
                    engine.erase_courier(record, is_already_applied=True)
            envelopes = sorted(batch.build_envelopes(), key=get_sort_key)
            yield EventBatch(batch.build_pings(), envelopes, batch.read_position.watermark_ms)


if __name__ == "__main__":
    main()
