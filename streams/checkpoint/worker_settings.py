"""Checks and records the settings that the state depends on, but that only workers need: `zones` and `predict`."""

import logging
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import cast

import msgspec
import redis
import shapely
from shapely.geometry import shape

from curbcast.features.demand.zone_file import ZoneGeometry, compute_zones_fingerprint, read_zone_geometries
from curbcast.features.demand.zones import is_h3_cell
from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.models.registry import TASK_SPECS
from curbcast.models.task import get_enabled_task_names
from curbcast.schemas.demand import ZoneState
from curbcast.schemas.settings import Settings
from curbcast.streams.checkpoint.liveness import POLL_INTERVAL_S, WORKER_EXIT_TIMEOUT_S, list_running_workers
from curbcast.streams.checkpoint.redis_client import translate_redis_errors
from curbcast.streams.checkpoint.redis_store import DELETING_FIELD, RedisCheckpointStore, WorkerFenced
from curbcast.streams.checkpoint.state_loss import StateIncomplete
from curbcast.streams.checkpoint.state_metadata import StateMismatch, check_settings, read_state_metadata
from curbcast.streams.engine import Engine

log = logging.getLogger("curbcast.worker")

_NO_ZONES_FILE = "no zones file"
# A published outline is simplified by 1e-4 degrees, and rounded.
_MAX_OUTLINE_ERROR_DEGREES = 2e-4


class WorkerSettingsCheck:
    """Compares one worker's `settings` with the state's record of them, and with the other workers' heartbeats."""

    def __init__(self, settings: Settings, worker_id: str) -> None:
        self._settings = settings
        self._worker_id = worker_id
        self._geometries = read_zone_geometries(settings)
        # The fingerprint covers the zones' ids, and so `zone_property`.
        self._zones = compute_zones_fingerprint(self._geometries) if self._geometries else _NO_ZONES_FILE
        self._predict = format_task_names(get_enabled_task_names(settings))

    def check_before_joining(self, store: RedisCheckpointStore) -> None:
        """Raise `StateMismatch` if this worker would be refused, before it can take shards from the others."""
        self._check_running_workers(store)
        metadata = read_state_metadata(self._settings, store)
        if DELETING_FIELD not in metadata:
            self._check_stored_settings(store, metadata)

    def check_before_loading(self, store: RedisCheckpointStore) -> None:
        """Raise `StateMismatch` if the state in `store`, or a worker that started meanwhile, has other settings."""
        metadata = read_state_metadata(self._settings, store)
        self._check_stored_settings(store, metadata)
        if metadata.get("predict", self._predict) != self._predict:
            self._check_running_workers(store)

    def record_settings(self, store: RedisCheckpointStore) -> None:
        """Store the settings in the existing metadata of `store`.

        Raises `StateIncomplete` if `predict` enables a model again, whose tables have missed events.
        """
        fields = {"zones": self._zones, "predict": self._predict}
        with translate_redis_errors(self._settings):
            while True:
                with suppress(redis.WatchError), store.redis.pipeline() as transaction:
                    transaction.watch(store.metadata_key)
                    metadata = read_state_metadata(self._settings, store)
                    if "shards" not in metadata or DELETING_FIELD in metadata:
                        raise WorkerFenced
                    if fields.items() <= metadata.items():
                        return
                    self._check_stored_settings(store, metadata)
                    if "predict" in metadata:
                        self._check_changed_tasks(store, metadata)
                    transaction.multi()
                    for field, value in fields.items():
                        transaction.hset(store.metadata_key, field, value)
                    transaction.execute()
                    return

    def _check_changed_tasks(self, store: RedisCheckpointStore, metadata: Mapping[str, str]) -> None:
        self._check_running_workers(store)
        if task_names := list_outdated_tasks(self._settings, store, metadata):
            raise StateIncomplete(
                f"the state of {', '.join(task_names)} lacks the events from while `predict` was {metadata['predict']}",
                "Keep that value, or run `curbcast recover` to accept the gap, or `curbcast recover --rebuild` to "
                "rebuild from what Kafka still holds",
            )
        log.warning(
            "`predict` changes from %s to %s. An added model starts with no history: `curbcast seed` provides it",
            metadata["predict"],
            self._predict,
        )

    def _check_running_workers(self, store: RedisCheckpointStore) -> None:
        deadline_s = time.monotonic() + WORKER_EXIT_TIMEOUT_S
        while conflicts := self._find_conflicting_workers(store):
            if time.monotonic() > deadline_s:
                worker_id, predict = conflicts.popitem()
                raise StateMismatch(
                    f"`predict` is {self._predict}, but the running worker {worker_id} has {predict}. Use that value "
                    "or another prefix. To change it, stop all the workers and then start them with the new value"
                )
            time.sleep(POLL_INTERVAL_S)

    def _find_conflicting_workers(self, store: RedisCheckpointStore) -> dict[str, str]:
        """Return the `predict` value of each other worker that differs from this one's, by worker id."""
        with translate_redis_errors(self._settings):
            heartbeats = list_running_workers(self._settings, store.redis)
            stored_predict = read_state_metadata(self._settings, store).get("predict", self._predict)
        # Unless a worker has recorded other models, one that lacks an optional model is of an earlier release, or may
        # not write its topic.
        implied_names = []
        if self._settings.predict == "all" and stored_predict == self._predict:
            implied_names = [name for name, spec in TASK_SPECS.items() if spec.is_optional]
        return {
            heartbeat.worker: format_task_names(heartbeat.models)
            for heartbeat in heartbeats
            if heartbeat.worker != self._worker_id
            and format_task_names([*heartbeat.models, *implied_names]) != self._predict
        }

    def _check_stored_settings(self, store: RedisCheckpointStore, metadata: Mapping[str, str]) -> None:
        check_settings(self._settings, metadata)
        stored_zones = metadata.get("zones")
        if stored_zones == self._zones or not metadata:
            return
        if stored_zones is None:
            # Release 0.1.0 recorded no fingerprint, but it published the outlines of its zones.
            with translate_redis_errors(self._settings):
                published_zones = cast(dict[bytes, bytes], store.redis.hgetall(self._settings.key("zones")))
            if not published_zones or _do_outlines_match(published_zones, self._geometries):
                return
        raise StateMismatch(
            f"the state in Redis was built with {stored_zones or 'other zones'}, but `zones` and `zone_property` give "
            f"{self._zones}. Use the earlier values or another prefix, or run `curbcast recover --rebuild` to rebuild "
            "the state from Kafka, and `curbcast seed` with the new zones"
        )


def format_task_names(task_names: Collection[str]) -> str:
    """Return `task_names` as a value of `predict` that does not depend on their order."""
    return ",".join(sorted(set(task_names)))


def list_outdated_tasks(settings: Settings, store: RedisCheckpointStore, metadata: Mapping[str, str]) -> list[str]:
    """Return the tasks in `settings.predict` with stored rows that the `predict` in `metadata` did not maintain."""
    previous_names = [name for name in metadata.get("predict", "").split(",") if name in TASK_SPECS]
    if not previous_names:
        return []
    maintained_tables = _list_table_names(settings, previous_names)
    scopes = (BROADCAST_SCOPE, *range(int(metadata["shards"])))
    outdated_names = []
    for task_name in sorted(set(get_enabled_task_names(settings)).difference(previous_names)):
        tables = _list_table_names(settings, [*previous_names, task_name]) - maintained_tables
        keys = [store.get_table_key(scope, table) for scope in scopes for table in tables]
        if keys and store.redis.exists(*keys):
            outdated_names.append(task_name)
    return outdated_names


def _list_table_names(settings: Settings, task_names: list[str]) -> set[str]:
    engine = Engine(msgspec.structs.replace(settings, predict=",".join(task_names), zones=None))
    return set(engine.context.tables)


def _do_outlines_match(published_zones: Mapping[bytes, bytes], geometries: Mapping[str, ZoneGeometry]) -> bool:
    """Return whether the polygons in `published_zones`, apart from H3 cells, are exactly `geometries`."""
    outlines = {}
    for field, value in published_zones.items():
        zone_id = field.decode()
        outline = msgspec.json.decode(value, type=ZoneState).outline
        if outline and (zone_id in geometries or not is_h3_cell(zone_id)):
            outlines[zone_id] = shape(outline)
    return outlines.keys() == geometries.keys() and all(
        shapely.hausdorff_distance(outline, geometries[zone_id].shape) <= _MAX_OUTLINE_ERROR_DEGREES
        for zone_id, outline in outlines.items()
    )
