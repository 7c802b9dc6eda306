"""The `delivery-eta` task."""

from typing import ClassVar, override

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.delivery_features import FEATURE_NAMES, FEATURE_SET
from curbcast.features.eta.delivery_providers import cross_model
from curbcast.features.eta.delivery_state import DeliveryState
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.waiting_orders import build_waiting_order_features
from curbcast.models.delivery.spec import SPEC
from curbcast.models.eta.feature_batch import Array
from curbcast.models.order_eta.predictor import OrderEtaPredictor
from curbcast.models.order_eta.task import OrderEtaTask


class DeliveryTask(OrderEtaTask):
    spec = SPEC
    feature_set = FEATURE_SET
    feature_names = FEATURE_NAMES
    predictor = OrderEtaPredictor(FEATURE_NAMES)
    deadline_column = "deliver_by"
    cross_model_groups = cross_model.FEATURE_GROUPS
    drift_exempt_features = (
        *("hour", "weekday", "poi_code", "place_pickups", "block_pickups", "courier_pickups"),
        *("place_deliveries", "dropoff_block_deliveries", "courier_deliveries"),
        # The fallbacks keep learning.
        *("pickup_estimate_s", "fallback_leg_s"),
        *cross_model.FEATURE_NAMES,
    )
    error_plot_features: ClassVar = {"pickup to drop-off (m)": "trip_m", "stops": "nearest_route_stops"}
    point_columns = (("lat", "lng"), ("dropoff_lat", "dropoff_lng"))

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        # This registers its tables even if the task is disabled.
        context.get_operator(DeliveryState)
        self.scoring_queue = self.request_operator.delivery_queue

    @classmethod
    @override
    def build_order_sequence(cls, requests: EtaRequests) -> tuple[Array, Array]:
        return build_waiting_order_features(requests, awaiting_delivery=True)

    @classmethod
    @override
    def build_baselines(cls, x: Array) -> dict[str, Array]:
        """An assignment's `current_eta_s` concerns the pickup, so there is none."""
        return {}

    @override
    def count_open_orders(self, requests: EtaRequests) -> Array:
        order_counts: Array = requests["waiting_count"] + requests["carried_count"] - 1
        return order_counts
