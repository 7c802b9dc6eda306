"""Reads the views of pings for requests that pings triggered, so that none sees a later ping of its range."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.accepted_pings import AcceptedPings

if TYPE_CHECKING:
    from curbcast.features.eta.declared.view_columns import ViewColumns
    from curbcast.features.views.ping_operator import PingViewOperator


class PingRangeReader:
    """Interleaves the reads of `view_columns` with the views' handling of a range of pings."""

    def __init__(self, context: ProcessingContext, view_columns: Sequence[ViewColumns]) -> None:
        self._view_columns = view_columns
        self._ping_views = cast("PingViewOperator", context.topology.get_listener("views-of-pings"))
        self._ping_columns = [columns for columns in view_columns if columns.reads_pings]
        # A window excludes the ping that triggered the request, whereas the courier's latest fields are that ping's.
        self._exclusive_columns = [columns for columns in self._ping_columns if not columns.includes_triggering_ping]
        self._inclusive_columns = [columns for columns in self._ping_columns if columns.includes_triggering_ping]

    def capture_requests(self, pings: AcceptedPings, start: int, end: int) -> None:
        """Capture the requests that `pings[start:end]` triggered. The views must not have received those pings."""
        if self._ping_columns and (
            times_ms := sorted({ts for columns in self._ping_columns for ts in columns.list_unread_times()})
        ):
            ping_times_ms = pings["ts"][start:end]
            first_indexes = (start + ping_times_ms.searchsorted(times_ms)).tolist()
            end_indexes = (start + ping_times_ms.searchsorted(times_ms, "right")).tolist()
            for ts, first_index, end_index in zip(times_ms, first_indexes, end_indexes, strict=True):
                for group, index in ((self._exclusive_columns, first_index), (self._inclusive_columns, end_index)):
                    if group:
                        self._ping_views.add_range_prefix(pings, start, index)
                    for columns in group:
                        columns.read_requests(until_ms=ts)
        for columns in self._view_columns:
            columns.read_requests()
