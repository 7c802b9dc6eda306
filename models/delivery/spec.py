"""The registration of the `delivery-eta` model."""

from curbcast.models.spec import TaskSpec, format_eta
from curbcast.schemas.predictions import DeliveryEta


def _summarize_record(record: DeliveryEta) -> str:
    return f"{record.courier_id} delivers {record.order_id} in {format_eta(record.eta_s, record.low_s, record.high_s)}"


SPEC = TaskSpec(
    name="delivery-eta",
    package="curbcast.models.delivery",
    task_class_name="DeliveryTask",
    topic="delivery-etas",
    record_type=DeliveryEta,
    key_field="order_id",
    is_update=lambda record: record.kind == "update",
    is_optional=True,
    required_tables=("orders",),
    demo_tables=("orders", "pings", "trips", "reports"),
    summarize_record=_summarize_record,
)
