"""The base class of the tasks that turn an order's requests into records, and into ETAs for the online store."""

from abc import abstractmethod
from collections.abc import Mapping
from itertools import compress
from math import nan
from typing import ClassVar, override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.feature_set import FeatureSet
from curbcast.features.eta.order_columns import OrderColumns
from curbcast.features.eta.order_operator import OrderEtaOperator
from curbcast.features.eta.prediction_ids import list_prediction_ids
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.requests import REQUEST_DTYPE, EntityStatus, EtaRequests
from curbcast.features.eta.snapshot_layout import SNAPSHOT_LAYOUT
from curbcast.features.eta.snapshots import ORDER_LAYOUT, PROMISE
from curbcast.features.fleet.rows import Order
from curbcast.models.eta.feature_batch import Array, EtaFeatureBatch
from curbcast.models.eta.task import EtaTask
from curbcast.models.order_eta.predictor import OrderEtaPredictor
from curbcast.models.runtime.onnx_model import OnnxModel
from curbcast.models.task import DeployedModels
from curbcast.schemas.predictions import Prediction

# The columns of a promise with one other waiting order. All others are missing.
_SAMPLE_VALUES = {
    "now": 1_700_000_000_000,
    "assigned_at": 1_700_000_000_000,
    "minute_of_week": 0,
    "waiting_count": 2,
    "carried_count": 0,
    "lat": 52.5,
    "lng": 13.4,
    "dropoff_lat": 52.51,
    "dropoff_lng": 13.41,
    "key_hash": 1,
    "fallback_s": 600,
}


class OrderEtaTask(EtaTask):
    """A subclass sets `scoring_queue`. Its records have the fields of `OrderEta`."""

    feature_set: ClassVar[FeatureSet[Order, OrderColumns]]
    predictor: ClassVar[OrderEtaPredictor]
    # The on-demand features, by the group names that the `neighbours` parameter in `model.json` lists.
    cross_model_groups: ClassVar[Mapping[str, tuple[str, ...]]]
    prediction_kinds = ("promise", "update")
    label_ttl_setting = "keep_orders"
    has_entity_status = True
    hysteresis = 0.4

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.request_operator = context.get_operator(OrderEtaOperator)
        self.prediction_listener = self.request_operator.create_listener(self.spec.name)
        # Whether a batch includes the sequence of waiting orders, which only MSTN4PAT reads.
        self.include_waiting_orders = False

    @classmethod
    @abstractmethod
    def build_order_sequence(cls, requests: EtaRequests) -> tuple[Array, Array]:
        """Return MSTN4PAT's sequence for `requests`: the features of the other orders, and the hash of each."""

    @classmethod
    @abstractmethod
    def build_baselines(cls, x: Array) -> dict[str, Array]:
        """Return `EtaFeatureBatch.baselines` for the feature matrix `x`."""

    @abstractmethod
    def count_open_orders(self, requests: EtaRequests) -> Array:
        """Return the value of the records' `open_orders` for each of `requests`."""

    @classmethod
    def build_feature_batch(cls, requests: EtaRequests, include_waiting_orders: bool = False) -> EtaFeatureBatch:
        """Return a row for each of `requests`. `include_waiting_orders` adds the inputs that only MSTN4PAT reads."""
        x = cls.feature_set.build_matrix(OrderColumns(requests))
        fallback = cls.predictor.build_fallback_estimates(requests["fallback_s"], x)
        extra_inputs = {}
        if include_waiting_orders:
            waiting, id_hashes = cls.build_order_sequence(requests)
            extra_inputs = {"waiting": waiting, "waiting_codes": id_hashes}
        return EtaFeatureBatch(
            x=x,
            fallback_s=fallback.eta_s,
            fallback_scale_s=fallback.scale_s,
            shard=requests.rows["shard"].copy(),
            kind=requests.rows["kind"].copy(),
            baselines=cls.build_baselines(x),
            extra_inputs=extra_inputs,
        )

    @classmethod
    @override
    def build_sample_features(cls) -> EtaFeatureBatch:
        rows = np.zeros(1, REQUEST_DTYPE)
        rows["related_count"] = 1
        values = np.array([[_SAMPLE_VALUES.get(name, nan) for name in SNAPSHOT_LAYOUT.names]])
        related = np.array([[_SAMPLE_VALUES.get(name, nan) for name in ORDER_LAYOUT.names]])
        requests = EtaRequests(rows, ["sample"], [None], values, SNAPSHOT_LAYOUT, related)
        return cls.build_feature_batch(requests, include_waiting_orders=True)

    @override
    def get_required_features(self, deployed_models: DeployedModels | None) -> frozenset[str]:
        """A trained model takes every column, but ignores the cross-model groups that its trainer did not select."""
        # A derived feature may read any column.
        if deployed_models is None or self.declared_features.derived_features:
            return frozenset(self.feature_names)
        required_names = set(self.feature_names).difference(*self.cross_model_groups.values())
        for model in _list_models(deployed_models):
            # A user's own model lists no groups, and may read all of them.
            selected_groups = model.parameters.get("neighbours", self.cross_model_groups)
            for group in selected_groups:
                required_names.update(self.cross_model_groups.get(group, ()))
        return frozenset(required_names)

    @override
    def prepare_batch(self, deployed_models: DeployedModels) -> None:
        models = _list_models(deployed_models)
        self.include_waiting_orders = any(model.parameters.get("reads_orders") for model in models)

    @override
    def build_built_in_features(self, requests: EtaRequests) -> EtaFeatureBatch:
        return self.build_feature_batch(requests, self.include_waiting_orders)

    @override
    def get_entity_status(self, key: str) -> EntityStatus | None:
        # The key of an order that reuses an id has a suffix.
        for order_id in (key, key.rpartition("#")[0]):
            if (order := self.context.fleet.orders.get(order_id)) and order.key == key:
                return "unassigned" if order.status == "unassigned" else "open" if order.is_open else None
        return None

    @override
    def build_records(self, quotes: EtaQuotes) -> list[Prediction]:
        """With `refresh` off, an update has a quote for the online store, but no record."""
        requests = quotes.requests
        kinds = requests.rows["kind"].tolist()
        order_ids, courier_ids, _ = zip(*requests.attributes, strict=True)
        records = map(
            self.spec.record_type,
            list_prediction_ids(requests),
            quotes.model_ids,
            map(self.prediction_kinds.__getitem__, kinds),
            order_ids,
            courier_ids,
            requests.rows["ts"].tolist(),
            *quotes.list_durations(),
            self.count_open_orders(requests).astype(int).tolist(),
            quotes.list_late_probabilities(),
            strict=True,
        )
        if self.request_operator.refresh_ms is None:
            return list(compress(records, (kind == PROMISE for kind in kinds)))
        return list(records)


def _list_models(deployed_models: DeployedModels) -> list[OnnxModel]:
    return [model for model in (deployed_models.active, deployed_models.shadow) if model]
