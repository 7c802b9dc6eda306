"""Runs the engine in the test's process: feed events, checkpoint, restart or take over, and read the outputs."""

import json
from collections import defaultdict
from itertools import batched

from curbcast.features.state.table import BROADCAST_SCOPE
from curbcast.models.registry import TASK_SPECS
from curbcast.schemas.batch import EventBatch, build_envelope, get_sort_key, get_timestamp
from curbcast.schemas.events import Ping
from curbcast.schemas.internal import ErasureRequest
from curbcast.schemas.ping_columns import build_ping_columns
from curbcast.schemas.settings import Settings
from curbcast.streams.engine import Engine


def build_batch(events, watermark_ms=None, replay_mode=None):
    """Return `events` as a sorted batch. By default `watermark_ms` is the time of the latest event."""
    pings = sorted((event for event in events if isinstance(event, Ping)), key=get_timestamp)
    envelopes = sorted((build_envelope(event) for event in events if not isinstance(event, Ping)), key=get_sort_key)
    for envelope in envelopes:
        envelope.replay_mode = replay_mode
    if watermark_ms is None:
        watermark_ms = max(event.ts for event in events)
    return EventBatch(build_ping_columns(pings), envelopes, watermark_ms)


class InMemoryStore:
    """Stands in for Redis. Harnesses that share one store act as the workers of one deployment."""

    def __init__(self):
        self.watermark_ms = 0
        # Encoded rows by table name, then by (scope, key).
        self.rows = defaultdict(dict)
        # By key without the prefix: JSON bytes for a string, and a dict for a hash or a geo set.
        self.online_keys = {}

    def load_tables(self, context):
        """Fill the tables of `context` with the broadcast rows and the rows of its shards."""
        scopes = {BROADCAST_SCOPE, *context.ownership.shards}
        for name, table in context.tables.items():
            # A restored table has another iteration order, and no result may depend on it.
            stored_rows = reversed(self.rows[name].items())
            table.load_rows((key, row) for (scope, key), row in stored_rows if scope in scopes)

    def write_tables(self, context):
        """Store the tables' changes, and return the bytes written by table. Only a leader writes broadcast rows."""
        written_bytes = {}
        for name, table in context.tables.items():
            removed_keys, changed_rows = table.take_changes()
            if not (table.keyed or context.ownership.is_leader):
                continue
            for scoped_key in removed_keys:
                self.rows[name].pop(scoped_key, None)
            for scope, keys_and_rows in changed_rows.items():
                for key, row in batched(keys_and_rows, 2, strict=True):
                    self.rows[name][scope, key] = row
                    written_bytes[name] = written_bytes.get(name, 0) + len(row)
        if context.ownership.is_leader:
            self.watermark_ms = context.watermark_ms
        return written_bytes

    def write_online_keys(self, updates):
        """Apply `updates` as Redis would: deletions first, and a hash without fields does not exist."""
        for key in updates.deleted_keys:
            self.online_keys.pop(key, None)
        for rule, max_versions in updates.expired_documents.items():
            for key, max_version in max_versions.items():
                if key in self.online_keys and json.loads(self.online_keys[key])[rule.version_fields[0]] <= max_version:
                    del self.online_keys[key]
        for key, fields in (*updates.deleted_hash_fields.items(), *updates.deleted_geo_members.items()):
            for field in fields:
                self.online_keys.get(key, {}).pop(field, None)
        for key, fields in updates.iter_hashes():
            self.online_keys.setdefault(key, {}).update(fields)
        for key, arguments in updates.geo_members.items():
            for lng, lat, member in batched(arguments, 3, strict=True):
                self.online_keys.setdefault(key, {})[member] = (lat, lng)
        self.online_keys.update(updates.strings)
        for rule, documents in updates.documents.items():
            for key, document in documents.items():
                self.online_keys[key] = _merge_documents(rule, self.online_keys.get(key, document), document)
        for key in [key for key, value in self.online_keys.items() if value == {}]:
            del self.online_keys[key]


class EngineHarness:
    """One worker's engine, with an `InMemoryStore` for its checkpoints. Its outputs accumulate across restarts."""

    def __init__(self, task_names=None, *, ownership=None, models=None, store=None, configure_engine=None, **settings):
        """Start an engine for `task_names` (by default those of `predict`), restored from `store` if one is given.

        `models` maps task names to `DeployedModels`. `configure_engine` receives each new engine before its tables
        are loaded, for example to add an operator. Other keyword arguments are `Settings` fields.
        """
        self.models = models or {}
        self.store = store or InMemoryStore()
        self._task_names = task_names
        self._ownership = ownership
        self._configure_engine = configure_engine
        self._settings = settings
        # Both by task name.
        self.predictions = defaultdict(list)
        self.scoring_events = defaultdict(list)
        self.rejection_reasons = []
        self.broadcast_updates = []
        # Of the last checkpoint.
        self.online_store_updates = None
        self.written_bytes = {}
        self._start_engine()

    @property
    def context(self):
        return self.engine.context

    @property
    def tables(self):
        return self.engine.context.tables

    @property
    def diagnostic_counts(self):
        return self.engine.context.diagnostic_counts

    @property
    def online_keys(self):
        """The online store as of the last checkpoint."""
        return self.store.online_keys

    def read_json(self, key, field=None):
        """Return the decoded value of the online store's `key`, or of its hash `field`, as of the last checkpoint."""
        value = self.online_keys[key]
        return json.loads(value if field is None else value[field])

    def process_events(self, events=(), watermark_ms=None, *, replay_mode=None, checkpoint=True):
        """Process `events` as one batch (see `build_batch`), and return its `EngineOutputs`."""
        return self.process_batch(build_batch(events, watermark_ms, replay_mode), checkpoint=checkpoint)

    def process_in_arrival_order(self, events):
        """Process each of `events` as a batch of its own, so that a late event is applied late."""
        for event in events:
            self.process_events([event])

    def process_batch(self, batch, *, checkpoint=True):
        """Process `batch`, write a checkpoint unless `checkpoint` is False, and return the `EngineOutputs`."""
        outputs = self.engine.process_batch(batch, self.models)
        for name in self.engine.tasks:
            self.predictions[name] += outputs.predictions.get(TASK_SPECS[name].topic, [])
            self.scoring_events[name] += outputs.scoring_events.get(name, [])
        self.rejection_reasons += [reason for _, reason in outputs.rejected_events]
        self.broadcast_updates += outputs.broadcast_updates
        if checkpoint:
            self.write_checkpoint()
        return outputs

    def apply_seeds(self, seeds):
        """Apply the `SeedRecord`s in `seeds`, and write a checkpoint."""
        for seed in seeds:
            self.engine.apply_seed(seed)
        self.write_checkpoint()

    def erase_courier(self, courier_id, ts):
        """Erase the data of `courier_id` up to `ts`, and write a checkpoint."""
        erasure = ErasureRequest(courier_id, ts)
        self.engine.prepare_erasures([erasure])
        self.engine.erase_courier(erasure, is_already_applied=False)
        self.write_checkpoint()

    def write_checkpoint(self, is_busy=False):
        """Write the online store's and the tables' changes to the store."""
        self.online_store_updates = self.engine.collect_online_store_updates(is_busy=is_busy)
        self.store.write_online_keys(self.online_store_updates)
        self.written_bytes = self.store.write_tables(self.context)

    def restart_engine(self, **settings):
        """Replace the engine with one restored from the last checkpoint, with `settings` overriding earlier ones."""
        self._settings = self._settings | settings
        self._start_engine()

    def take_over_shards(self, ownership):
        """Return the harness of another worker, which restores the shards in `ownership` from the same store."""
        return EngineHarness(
            self._task_names,
            ownership=ownership,
            models=self.models,
            store=self.store,
            configure_engine=self._configure_engine,
            **self._settings,
        )

    def _start_engine(self):
        self.engine = Engine(Settings(**self._settings), self._ownership, self._task_names)
        if self._configure_engine:
            self._configure_engine(self.engine)
        if self._task_names is None:
            self.engine.register_disabled_tasks()
        self.store.load_tables(self.context)
        self.engine.finish_restore(self.store.watermark_ms)


def _merge_documents(rule, stored_json, new_json):
    stored = json.loads(stored_json)
    new = json.loads(new_json)
    # max returns the first of equal versions, so the new document wins a tie.
    merged = dict(max(new, stored, key=lambda document: [document[name] for name in rule.version_fields]))
    if stored.get(rule.generation_field) == new.get(rule.generation_field):
        for name in rule.write_once_fields:
            merged[name] = new[name] if stored[name] is None else stored[name]
    return new_json if merged == new else json.dumps(merged).encode()
