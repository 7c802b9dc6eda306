"""Deduplicates parking reports by report id, and passes them to their listeners."""

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.seen_ids import SeenIds
from curbcast.schemas.batch import EMIT_ONLY, ReplayMode
from curbcast.schemas.events import Report


class ParkingReportProcessor:
    def __init__(self, context: ProcessingContext) -> None:
        self._listeners = context.topology.report_listeners
        self._seen_ids = SeenIds(context, table_name="report-ids", filter_name="reports")

    def apply_event(self, report: Report, replay_mode: ReplayMode | None) -> None:
        """Pass `report` to every `ReportListener`, unless it is a repeat or `replay_mode` is `EMIT_ONLY`."""
        if replay_mode is not EMIT_ONLY and self._seen_ids.add_id(report.report_id, report.ts):
            for listener in self._listeners:
                listener.update_on_report(report)
