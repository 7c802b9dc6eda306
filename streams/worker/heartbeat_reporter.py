"""Writes a worker's heartbeat to the `workers` hash in Redis, and reads the other workers' addresses there."""

import logging
from contextlib import suppress
from typing import cast

import msgspec
import redis

from curbcast.features.demand.seeding import OTHER_ZONES_NOTICE
from curbcast.models.task import get_enabled_task_names
from curbcast.schemas.demand import ZONE_LIMIT_MESSAGE, ZONE_LIMIT_NOTICE, ZONE_LIMIT_REMEDIATION
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import HOUR, Settings
from curbcast.schemas.state import WorkerHealth
from curbcast.streams.checkpoint.liveness import list_running_workers
from curbcast.streams.worker.model_watcher import ModelWatcher
from curbcast.streams.worker.stats import WorkerStats

log = logging.getLogger("curbcast.worker")

# Killed workers leave their last heartbeat behind. Each new worker deletes those that are older than this.
_HEARTBEAT_TTL_MS = HOUR
# The notices that need an operator, each of which is logged once.
_WARNINGS_BY_NOTICE = {
    ZONE_LIMIT_NOTICE: f"{ZONE_LIMIT_MESSAGE}: {ZONE_LIMIT_REMEDIATION}",
    OTHER_ZONES_NOTICE: "seeds made with other zones are skipped: run `curbcast seed` with this worker's `zones`",
}


class HeartbeatReporter:
    def __init__(
        self, settings: Settings, redis_client: redis.Redis, stats: WorkerStats, model_watcher: ModelWatcher
    ) -> None:
        self._key = settings.key("workers")
        self._task_names = get_enabled_task_names(settings)
        self._redis = redis_client
        self._stats = stats
        self._model_watcher = model_watcher
        self._has_deleted_expired = False
        self._settings = settings
        # The query API's address of each shard's owner, as of the last heartbeat. It is None if that API is off.
        self.api_addresses: dict[int, str | None] = {}
        self._unlogged_warnings = dict(_WARNINGS_BY_NOTICE)

    def write_heartbeat(self) -> None:
        """Write the current statistics. Blocks, and raises `redis.RedisError` during an outage."""
        heartbeat = self._stats.build_heartbeat(self._get_active_model_ids())
        for notice in heartbeat.counts.keys() & self._unlogged_warnings:
            log.warning("%s", self._unlogged_warnings.pop(notice))
        self._redis.hset(self._key, heartbeat.worker, msgspec.json.encode(heartbeat))
        if heartbeat.api:
            workers = sorted(list_running_workers(self._settings, self._redis), key=lambda worker: worker.written_at)
            self.api_addresses = {shard: worker.api for worker in workers for shard in worker.shards}
        if not self._has_deleted_expired:
            self._delete_heartbeats_before(heartbeat.written_at - _HEARTBEAT_TTL_MS)
            self._has_deleted_expired = True

    def delete_heartbeat(self) -> None:
        """Remove this worker from the hash, if Redis is reachable."""
        with suppress(redis.RedisError):
            self._redis.hdel(self._key, self._stats.worker_id)

    def _delete_heartbeats_before(self, timestamp_ms: int) -> None:
        for value in cast(list[bytes], self._redis.hvals(self._key)):
            heartbeat = msgspec.json.decode(value, type=WorkerHealth)
            if heartbeat.written_at < timestamp_ms:
                self._redis.hdel(self._key, heartbeat.worker)

    def _get_active_model_ids(self) -> dict[str, str]:
        model_ids = dict.fromkeys(self._task_names, FALLBACK)
        for task_name, deployed in self._model_watcher.models.items():
            if deployed.active:
                model_ids[task_name] = deployed.active.model_id
        return model_ids
