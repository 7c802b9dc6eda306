"""Decides whether a task's state is recent enough to answer queries."""

import time
from math import inf

from curbcast.streams.source.input_batch import ReadPosition

# At a high event rate the reader often has a backlog for a few milliseconds, which must not fail any query.
_MAX_BACKLOG_AGE_S = 0.25
# The reader reports its position at least once a second.
_MAX_POSITION_AGE_S = 2.5


class FreshnessTracker:
    """Tracks when the reader last saw the end of the log at a position that the state includes."""

    def __init__(self) -> None:
        self._caught_up_time_s = -inf
        self._has_backlog = True

    def record_position(self, position: ReadPosition) -> None:
        """Record that the state includes everything before `position`."""
        self._has_backlog = position.is_catching_up
        if not position.is_catching_up:
            self._caught_up_time_s = position.read_time_s

    def record_failure(self) -> None:
        """Record that the state is inconsistent."""
        self._caught_up_time_s = -inf

    @property
    def is_fresh(self) -> bool:
        max_age_s = _MAX_BACKLOG_AGE_S if self._has_backlog else _MAX_POSITION_AGE_S
        return time.monotonic() - self._caught_up_time_s < max_age_s
