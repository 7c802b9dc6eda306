"""Helpers for replaying history through the engine."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_REPLAY_GC_THRESHOLDS = (200_000, 20, 20)


@contextmanager
def reduce_gc_frequency() -> Iterator[None]:
    """Raise the cyclic garbage collector's thresholds, so that it traverses the large engine state less often."""
    previous_thresholds = gc.get_threshold()
    gc.set_threshold(*_REPLAY_GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*previous_thresholds)
