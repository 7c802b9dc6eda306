"""Joins precomputed feature values to orders with Feast's `get_historical_features`. It runs in its own environment.

It uses the DuckDB offline store. The default file store forms every pair of rows that share a key before it compares
their times, so it cannot run a citywide view. A TTL of one second, the shortest, keeps the join as small as possible.
"""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType
from feast.data_format import ParquetFormat
from feast.types import Float64

_TIMESTAMP_COLUMN = "event_timestamp"


def create_store(directory: Path, views: dict[str, dict]) -> FeatureStore:
    """Returns a store with each of `views`, whose values are in `directory / f"{name}.parquet"`."""
    config = RepoConfig(
        project="orders",
        provider="local",
        registry=str(directory / "registry.db"),
        offline_store={"type": "duckdb"},
        online_store=None,
        entity_key_serialization_version=3,
        repo_path=directory,
    )
    keys = {view["key"] for view in views.values()} - {None}
    entities = {key: Entity(name=key, join_keys=[key], value_type=ValueType.STRING) for key in keys}
    feature_views = [
        FeatureView(
            name=name,
            entities=[entities[view["key"]]] if view["key"] else [],
            ttl=timedelta(seconds=1),
            schema=[Field(name=feature, dtype=Float64) for feature in view["features"]],
            source=FileSource(
                path=str(directory / f"{name}.parquet"), file_format=ParquetFormat(), timestamp_field=_TIMESTAMP_COLUMN
            ),
            online=False,
        )
        for name, view in views.items()
    ]
    store = FeatureStore(config=config)
    store.apply([*entities.values(), *feature_views])
    return store


def main(directory: Path) -> None:
    """Reads `views.json` and `entities.parquet` in `directory`, and writes `rows.parquet` and `seconds.json`."""
    views = json.loads((directory / "views.json").read_text())
    store = create_store(directory, views)
    references = [f"{name}:{feature}" for name, view in views.items() for feature in view["features"]]
    entity_rows = pd.read_parquet(directory / "entities.parquet")
    wall_start_s = time.perf_counter()
    cpu_start_s = time.process_time()
    rows = store.get_historical_features(entity_rows, references, full_feature_names=True).to_arrow()
    seconds = [time.perf_counter() - wall_start_s, time.process_time() - cpu_start_s]
    pq.write_table(rows, directory / "rows.parquet")
    (directory / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
