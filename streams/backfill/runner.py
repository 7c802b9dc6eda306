"""`BackfillRunner`: runs a stream task's backfills in another process, and merges their results between batches."""

import logging
import os
import pickle
import subprocess
import threading
from collections import deque

from curbcast.features.context import ProcessingContext
from curbcast.features.views.backfill import BackfillChunk, merge_chunk
from curbcast.features.views.view_operator import ViewOperator
from curbcast.streams.backfill.job import BackfillJob, list_backfill_jobs
from curbcast.streams.checkpoint.state_metadata import StateMetadata
from curbcast.streams.source.module_process import start_module_process

log = logging.getLogger("curbcast.worker")

_RETRY_DELAY_S = 30.0


class BackfillRunner:
    def __init__(self, context: ProcessingContext, metadata: StateMetadata) -> None:
        """Start the pending backfills of `context`, whose end offsets must be recorded, and return at once."""
        self._settings = context.settings
        self._metadata = metadata
        self._views = context.get_operator(ViewOperator)
        # The results that are not merged yet. The thread fills it once.
        self.chunks: deque[BackfillChunk] = deque()
        self._closed = threading.Event()
        self._process: subprocess.Popen[bytes] | None = None
        self._process_lock = threading.Lock()
        names = sorted(self._views.list_filling_features(context.watermark_ms))
        log.info("filling from the history in Kafka: %s", ", ".join(names) or "new views")
        self._start_jobs()

    def merge_next_chunk(self) -> None:
        """Merge one of `chunks`, which must not be empty. Call it between batches, before a checkpoint."""
        if self._seeded_ranges != dict(self._views.catalog.seeded_ranges):
            # The chunks may count events that a new seed also has.
            self.chunks.clear()
            self._start_jobs()
            return
        merge_chunk(self._views, self.chunks.popleft())
        if not self._views.catalog.list_pending_backfills():
            names = sorted(self._views.list_filling_features(self._views.context.watermark_ms))
            log.info("finished filling from Kafka; windows that are not full yet: %s", ", ".join(names) or "none")

    def close(self) -> None:
        """End the process. The next stream task continues from the checkpoint."""
        with self._process_lock:
            self._closed.set()
            if self._process:
                self._process.kill()

    def _start_jobs(self) -> None:
        self._seeded_ranges = dict(self._views.catalog.seeded_ranges)
        jobs = list_backfill_jobs(self._views.catalog)
        threading.Thread(target=self._run_jobs, args=(jobs,), name="view-backfill", daemon=True).start()

    def _run_jobs(self, jobs: list[BackfillJob]) -> None:
        # The settings contain passwords, which a command line would expose.
        request = pickle.dumps((os.getpid(), self._settings, self._metadata, jobs))
        while process := self._start_process():
            output, errors = process.communicate(request)
            if process.returncode == 0:
                self.chunks.extend(pickle.loads(output))
                return
            if not self._closed.is_set():
                reason = errors.decode(errors="replace").strip() or f"exit status {process.returncode}"
                log.warning("cannot fill the new views; retrying in %g s: %s", _RETRY_DELAY_S, reason)
            self._closed.wait(_RETRY_DELAY_S)

    def _start_process(self) -> subprocess.Popen[bytes] | None:
        """Return None after `close`."""
        with self._process_lock:
            if self._closed.is_set():
                return None
            self._process = start_module_process(
                "curbcast.streams.backfill.replay",
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
            return self._process
