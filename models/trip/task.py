"""The `trip-eta` task: turns ride requests into records."""

from typing import ClassVar, override

import numpy as np

from curbcast.features.context import ProcessingContext
from curbcast.features.eta.quotes import EtaQuotes
from curbcast.features.eta.requests import EntityStatus, EtaRequests
from curbcast.features.eta.trip_features import FEATURE_INDEX, FEATURE_NAMES, FEATURE_SET, build_feature_matrix
from curbcast.features.eta.trip_operator import TripEtaOperator
from curbcast.features.fleet.rides import is_ride_known
from curbcast.models.eta.feature_batch import CURRENT_ETA_BASELINE, ROUTER_BASELINE, EtaFeatureBatch
from curbcast.models.eta.task import EtaTask
from curbcast.models.trip.predictor import TripPredictor
from curbcast.models.trip.spec import SPEC
from curbcast.schemas.predictions import Prediction, TripEta

# The fallback's expected error is linear in its ETA.
_FALLBACK_SCALE_SLOPE = 0.2
_FALLBACK_SCALE_INTERCEPT_S = 40


class TripTask(EtaTask):
    spec = SPEC
    predictor = TripPredictor(FEATURE_NAMES)
    feature_set = FEATURE_SET
    feature_names = FEATURE_NAMES
    drift_exempt_features = (
        "minute_of_week",
        "request_type",
        "distance_eta_s",
        *(name for name in FEATURE_NAMES if name.endswith("_slowdown_usual")),
    )
    error_plot_features: ClassVar = {"distance (m)": "distance_m"}
    has_entity_status = True
    point_columns = (("origin_lat", "origin_lng"), ("dest_lat", "dest_lng"))

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self.scoring_queue = context.get_operator(TripEtaOperator).scoring_queue

    @override
    def build_built_in_features(self, requests: EtaRequests) -> EtaFeatureBatch:
        x = build_feature_matrix(requests)
        fallback_s = requests["fallback_s"].astype(np.float32)
        return EtaFeatureBatch(
            x=x,
            fallback_s=fallback_s,
            fallback_scale_s=fallback_s * _FALLBACK_SCALE_SLOPE + _FALLBACK_SCALE_INTERCEPT_S,
            shard=requests.rows["shard"],
            baselines={
                ROUTER_BASELINE: x[:, FEATURE_INDEX["route_eta_s"]],
                CURRENT_ETA_BASELINE: x[:, FEATURE_INDEX["current_eta_s"]],
            },
        )

    @override
    def get_entity_status(self, key: str) -> EntityStatus | None:
        return "open" if is_ride_known(self.context, key) else None

    @override
    def build_records(self, quotes: EtaQuotes) -> list[Prediction]:
        requests = quotes.requests
        return list(
            map(
                TripEta,
                map("trip:".__add__, requests.keys),
                quotes.model_ids,
                requests.keys,
                requests.rows["ts"].tolist(),
                *quotes.list_durations(),
                requests["published_route_eta_s"].tolist(),
                strict=True,
            )
        )
