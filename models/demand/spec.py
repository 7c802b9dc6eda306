"""The registration of the `od-demand` model."""

from curbcast.models.spec import TaskSpec
from curbcast.schemas.predictions import OdDemand

_TABLES_BY_SOURCE = {
    "trips": ("trips", "od_counts"),
    "orders": ("orders", "od_counts"),
    "both": ("trips", "orders", "od_counts"),
}


def _summarize_record(record: OdDemand) -> str:
    return f"{sum(record.demand.values()):.0f} requests from zone {record.origin_zone} this hour"


SPEC = TaskSpec(
    name="od-demand",
    package="curbcast.models.demand",
    task_class_name="DemandTask",
    topic="od-demand",
    record_type=OdDemand,
    key_field="origin_zone",
    time_field="interval_start",
    required_tables=_TABLES_BY_SOURCE["trips"],
    select_required_tables=lambda settings: _TABLES_BY_SOURCE[settings.demand_source],
    demo_tables=("od_counts",),
    summarize_record=_summarize_record,
)
