"""Formats records as table rows one at a time, with a column layout for each record type."""

from base64 import b64decode
from collections.abc import Callable
from datetime import tzinfo
from heapq import nlargest
from operator import attrgetter
from typing import Any

from rich.cells import cell_len

from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.errors import escape_control_characters
from curbcast.schemas.events import OrderEvent, Ping, Report, RideEvent, SourceEvent
from curbcast.schemas.predictions import (
    DeadLetter,
    DeliveryEta,
    FeatureLog,
    OdDemand,
    ParkingDifficulty,
    PickupEta,
    TripEta,
)
from curbcast.terminal.formatting import format_duration, format_timestamp

# The header, the minimum width, and a field name or a function of the record.
type ColumnSpec = tuple[str, int, str | Callable[[Any], object]]
_MAX_COLUMN_WIDTH = 40
_MAX_LISTED_FLOWS = 3
_PAYLOAD_PREVIEW_BASE64_LENGTH = 80


class RecordTable:
    """A streaming table of `record_type`. Cells are never truncated: a long one widens its column for later rows."""

    def __init__(self, record_type: type, timezone: tzinfo) -> None:
        columns = _build_column_layouts(timezone)[record_type]
        self._headers = [header for header, _, _ in columns]
        self._widths = [max(width, len(header)) for header, width, _ in columns]
        self._getters = [attrgetter(getter) if isinstance(getter, str) else getter for _, _, getter in columns]

    def format_header(self) -> str:
        return self._format_line(self._headers)

    def format_row(self, record: object) -> str:
        values = [get_value(record) for get_value in self._getters]
        return self._format_line(["-" if value is None else escape_control_characters(str(value)) for value in values])

    def _format_line(self, cells: list[str]) -> str:
        padded_cells = []
        for index, cell in enumerate(cells):
            cell_width = cell_len(cell)
            self._widths[index] = max(self._widths[index], min(cell_width, _MAX_COLUMN_WIDTH))
            padded_cells.append(cell + " " * (self._widths[index] - cell_width))
        return "  ".join(padded_cells).rstrip()


def _build_column_layouts(timezone: tzinfo) -> dict[type, list[ColumnSpec]]:
    time: ColumnSpec = ("TIME", 14, lambda record: format_timestamp(record.ts, timezone, "%m-%d %H:%M:%S"))
    order: ColumnSpec = ("ORDER", 10, "order_id")
    courier: ColumnSpec = ("COURIER", 8, "courier_id")
    request: ColumnSpec = ("REQUEST", 10, "request_id")
    model: ColumnSpec = ("MODEL", 0, "model")
    point: ColumnSpec = ("POINT", 20, lambda record: _format_point(record.lat, record.lng))
    eta: list[ColumnSpec] = [
        ("ETA", 6, lambda record: format_duration(record.eta_s)),
        ("80% RANGE", 15, lambda record: f"{format_duration(record.low_s)} - {format_duration(record.high_s)}"),
    ]
    order_eta: list[ColumnSpec] = [time, ("KIND", 7, "kind"), order, courier, *eta, ("OPEN", 0, "open_orders"), model]
    # A model without a layout below is shown with the summary from its `TaskSpec`.
    summary_columns: dict[type, list[ColumnSpec]] = {
        spec.record_type: [("ID", 16, "id"), ("PREDICTION", 40, spec.summarize_record), model]
        for spec in TASK_SPECS.values()
    }
    return summary_columns | {
        PickupEta: order_eta,
        DeliveryEta: order_eta,
        TripEta: [time, request, *eta, ("ROUTE", 6, lambda record: format_duration(record.route_eta_s)), model],
        OdDemand: [
            ("INTERVAL", 11, lambda record: format_timestamp(record.interval_start, timezone, "%m-%d %H:%M")),
            ("ORIGIN", 15, "origin_zone"),
            ("TOTAL", 6, lambda record: f"{sum(record.demand.values()):.1f}"),
            ("MODEL", 12, "model"),
            ("LARGEST FLOWS", 0, _format_largest_flows),
        ],
        ParkingDifficulty: [
            time,
            order,
            ("LEVEL", 7, "level"),
            ("P(LIMITED)", 0, lambda record: f"{record.p_limited:.2f}"),
            ("ARRIVALS", 0, "arrivals"),
            ("CELL", 10, "cell"),
            model,
        ],
        FeatureLog: [time, ("TASK", 12, "task"), ("ID", 24, "id"), ("FEATURES", 0, _format_features)],
        DeadLetter: [
            ("TOPIC", 24, "topic"),
            ("OFFSET", 10, lambda record: f"{record.partition}@{record.offset}"),
            ("REASON", 40, "reason"),
            (
                "VALUE PREFIX",
                0,
                lambda record: b64decode(record.value_base64[:_PAYLOAD_PREVIEW_BASE64_LENGTH]).decode(errors="replace"),
            ),
        ],
        Ping: [time, courier, point, ("M/S", 5, "speed_mps"), ("ACCURACY", 0, "accuracy_m")],
        OrderEvent: [
            time,
            ("TYPE", 10, "type"),
            order,
            courier,
            point,
            ("PICKUP BY", 0, lambda record: record.pickup_by and format_timestamp(record.pickup_by, timezone)),
        ],
        RideEvent: [
            time,
            ("TYPE", 9, "type"),
            request,
            ("FROM", 20, lambda record: record.origin_zone or _format_point(record.origin_lat, record.origin_lng)),
            ("TO", 0, lambda record: record.dest_zone or _format_point(record.dest_lat, record.dest_lng)),
        ],
        SourceEvent: [
            time,
            ("ID", 10, "id"),
            ("FIELDS", 0, lambda record: ", ".join(f"{name}={value}" for name, value in record.extras)),
        ],
        Report: [time, ("REPORT", 10, "report_id"), point, ("ANSWER", 0, "answer")],
    }


def _format_point(lat: float | None, lng: float | None) -> str | None:
    return None if lat is None or lng is None else f"{lat:.5f},{lng:.5f}"


def _format_features(record: FeatureLog) -> str:
    return " ".join(
        f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
        for name, value in record.features.items()
        if value is not None
    )


def _format_largest_flows(forecast: OdDemand) -> str:
    largest = nlargest(_MAX_LISTED_FLOWS, forecast.demand.items(), key=lambda flow: flow[1])
    return ", ".join(f"{destination} {demand:.1f}" for destination, demand in largest)
