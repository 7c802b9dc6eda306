"""Serves trip quotes from Feast's Redis online store and the demo's ONNX model, behind FastAPI.

It runs in its own environment, and is configured for the lowest latency: one online read for each request, a registry
that is never refreshed, uvloop and httptools, no thread pool and no access log. It omits the calibration of intervals.
"""

import sys
from datetime import UTC, datetime
from math import nan
from pathlib import Path

import numpy as np
import pandas as pd
import uvicorn
from fastapi import FastAPI
from feast import Entity, FeatureService, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.types import Float64
from pydantic import BaseModel

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY, DEMO_SCENARIO
from curbcast.features.context import ProcessingContext
from curbcast.features.eta.trip_providers import request as request_provider
from curbcast.features.eta.trip_providers.traffic import TrafficValues
from curbcast.features.eta.trip_snapshots import TripRequest
from curbcast.features.traffic.courier_speeds import get_grid_cell
from curbcast.models.runtime.loader import ModelLoader
from curbcast.models.trip.task import TripTask
from curbcast.schemas.events import RideEvent
from curbcast.schemas.queries import TRIP_QUOTE_PATH
from curbcast.schemas.settings import Settings

_CITY_RADIUS_DEGREES = 0.1
_CELL_SAMPLE_COUNT = 200


class TripBody(BaseModel):
    ts: int
    origin_lat: float
    origin_lng: float
    dest_lat: float
    dest_lng: float
    route_eta_s: float | None = None


class EtaBody(BaseModel):
    eta_s: float
    low_s: float
    high_s: float
    model: str


def create_store(redis_address: str, directory: Path) -> tuple[FeatureStore, FeatureService]:
    """Returns a store with random traffic features for each grid cell. A row repeats the city-wide features."""
    config = RepoConfig(
        project="trips",
        provider="local",
        registry={"path": str(directory / "registry.db"), "cache_ttl_seconds": 0},
        online_store={"type": "redis", "connection_string": redis_address},
        entity_key_serialization_version=3,
        repo_path=directory,
    )
    offsets = np.linspace(-_CITY_RADIUS_DEGREES, _CITY_RADIUS_DEGREES, _CELL_SAMPLE_COUNT).tolist()
    lat, lng = DEMO_SCENARIO.center
    cells = sorted({get_grid_cell(lat + north, lng + east) for north in offsets for east in offsets})
    values = np.random.default_rng(0).normal(0, 0.1, (len(cells), len(TrafficValues._fields)))
    rows = pd.DataFrame(values, columns=TrafficValues._fields).assign(cell=cells, event_timestamp=datetime.now(UTC))
    rows.to_parquet(directory / "traffic.parquet")
    entity = Entity(name="cell", join_keys=["cell"], value_type=ValueType.STRING)
    view = FeatureView(
        name="traffic",
        entities=[entity],
        schema=[Field(name=name, dtype=Float64) for name in TrafficValues._fields],
        source=FileSource(path=str(directory / "traffic.parquet"), timestamp_field="event_timestamp"),
    )
    store = FeatureStore(config=config)
    store.apply([entity, view, FeatureService(name="trip", features=[view])])
    store.write_to_online_store("traffic", rows)
    return store, store.get_feature_service("trip")


def create_app(store: FeatureStore, service: FeatureService) -> FastAPI:
    settings = Settings(models=str(DEMO_MODELS_DIRECTORY), predict="trip-eta")
    model = ModelLoader(settings).load_models()["trip-eta"].active
    context = ProcessingContext(settings)
    task = TripTask(context)
    read_request_features = request_provider.PROVIDERS[0].create_reader(context)
    queue = task.scoring_queue
    app = FastAPI()

    @app.post(TRIP_QUOTE_PATH)
    async def quote_trip(body: TripBody) -> EtaBody:
        cells = [get_grid_cell(body.origin_lat, body.origin_lng), get_grid_cell(body.dest_lat, body.dest_lng)]
        columns = store.get_online_features(service, {"cell": cells}).to_dict()
        traffic = [columns[name][name.startswith("dest_")] for name in TrafficValues._fields]
        points = (body.origin_lat, body.origin_lng, body.dest_lat, body.dest_lng)
        trip = TripRequest(*points, RideEvent("quote", body.ts, "requested", *points, route_eta_s=body.route_eta_s))
        request_values = read_request_features(trip, body.ts)
        values = [*request_values, *(nan if value is None else value for value in traffic)]
        values += [request_values.distance_eta_s] * (len(queue.layout.names) - len(values))
        queue.add_request("quote", body.ts, 0, values)
        (events,) = queue.take_events()
        estimates = task.predictor.predict(model, task.build_features(events.requests))
        eta_s = estimates.eta_s.item()
        scale_s = estimates.scale_s.item()
        return EtaBody(eta_s=eta_s, low_s=eta_s - scale_s, high_s=eta_s + scale_s, model=model.model_id)

    return app


def main(port: str, redis_address: str, directory: str) -> None:
    app = create_app(*create_store(redis_address, Path(directory)))
    uvicorn.run(
        app, host="127.0.0.1", port=int(port), loop="uvloop", http="httptools", access_log=False, timeout_keep_alive=600
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
