"""The `pickup-eta` task."""

from typing import ClassVar, override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.pickup_features import FEATURE_INDEX, FEATURE_NAMES, FEATURE_SET
from curbcast.features.eta.pickup_providers import cross_model
from curbcast.features.eta.requests import EtaRequests
from curbcast.features.eta.waiting_orders import build_waiting_order_features
from curbcast.models.eta.feature_batch import CURRENT_ETA_BASELINE, Array
from curbcast.models.order_eta.predictor import OrderEtaPredictor
from curbcast.models.order_eta.task import OrderEtaTask
from curbcast.models.pickup.spec import SPEC


class PickupTask(OrderEtaTask):
    spec = SPEC
    feature_set = FEATURE_SET
    feature_names = FEATURE_NAMES
    predictor = OrderEtaPredictor(FEATURE_NAMES)
    deadline_column = "pickup_by"
    cross_model_groups = cross_model.FEATURE_GROUPS
    drift_exempt_features = (
        *("hour", "weekday", "poi_code", "place_pickups", "block_pickups", "courier_pickups"),
        *cross_model.FEATURE_NAMES,
    )
    error_plot_features: ClassVar = {"distance (m)": "distance_m", "open orders": "open_orders"}
    point_columns = (("lat", "lng"),)

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.scoring_queue = self.request_operator.pickup_queue

    @classmethod
    @override
    def build_order_sequence(cls, requests: EtaRequests) -> tuple[Array, Array]:
        return build_waiting_order_features(requests)

    @classmethod
    @override
    def build_baselines(cls, x: Array) -> dict[str, Array]:
        return {CURRENT_ETA_BASELINE: np.maximum(x[:, FEATURE_INDEX["current_eta_s"]], 0)}

    @override
    def count_open_orders(self, requests: EtaRequests) -> Array:
        return requests["waiting_count"] - 1
