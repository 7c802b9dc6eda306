"""The engine that workers, backtests and training share: a batch of events in, predictions and state changes out."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from curbcast.features.bootstrap import BootstrapOperator, apply_seed_record
from curbcast.features.context import ProcessingContext
from curbcast.features.demand.counter_operator import OdCounterOperator
from curbcast.features.demand.order_demand import OrderDemandOperator
from curbcast.features.fleet.online_keys import FleetKeyRenderer
from curbcast.features.listeners import PublishedPredictionListener, TimerListener
from curbcast.features.operator import NEVER
from curbcast.features.state.online_store_updates import OnlineStoreUpdates
from curbcast.features.state.ownership import ShardOwnership
from curbcast.features.views.catalog import VIEWS_OPERATOR_NAME, ViewCatalog
from curbcast.models.registry import TASK_SPECS, get_task_spec
from curbcast.models.runtime.readiness import ModelReadinessGate
from curbcast.models.task import DeployedModels, PredictionTask, TaskOutput, get_enabled_task_names, get_task_class
from curbcast.schemas.batch import EventBatch, EventEnvelope, get_first_timestamp
from curbcast.schemas.events import Ping
from curbcast.schemas.internal import BroadcastUpdate, ErasureRequest, SeedRecord
from curbcast.schemas.kernels import load_kernels
from curbcast.schemas.predictions import FeatureLog, Prediction
from curbcast.schemas.settings import Settings
from curbcast.streams.event_dispatcher import EventDispatcher
from curbcast.streams.publication_history import PublicationHistory

_FALLBACK_ONLY = DeployedModels()

# Receives a topic, without the prefix, and prediction records for it.
type PredictionCallback = Callable[[str, list[Prediction]], None]


@dataclass(slots=True, kw_only=True)
class EngineOutputs:
    """What one batch produced."""

    # By topic.
    predictions: dict[str, list[Prediction]]
    # Each with the reason.
    rejected_events: list[tuple[EventEnvelope, str]]
    # By shard.
    misrouted_pings: Mapping[int, list[Ping]]
    broadcast_updates: list[BroadcastUpdate]
    # By task name: what its `scoring_queue` held.
    scoring_events: dict[str, list[Any]]
    feature_logs: list[FeatureLog]


class _ScoredEvents:
    """The requests and labels that were passed to the tasks during one batch, and their records, by task name."""

    def __init__(self) -> None:
        self.events: defaultdict[str, list[Any]] = defaultdict(list)
        self.records: defaultdict[str, list[Prediction]] = defaultdict(list)


class Engine:
    """Deterministic: it does no I/O and reads no clock. After any exception, discard it and restore a checkpoint."""

    def __init__(
        self,
        settings: Settings,
        ownership: ShardOwnership | None = None,
        task_names: Iterable[str] | None = None,
        *,
        fires_timers: bool = True,
    ) -> None:
        """Run the tasks `task_names`, by default those of the `predict` setting, in the order of the registry.

        Without `fires_timers`, no `TimerListener` is called.
        """
        if task_names is None:
            task_names = get_enabled_task_names(settings)
        self.context = ProcessingContext(settings, ownership, [get_task_spec(name).name for name in task_names])
        self._event_dispatcher = EventDispatcher(self.context)
        self._fleet_key_renderer = FleetKeyRenderer(self.context)
        # The OD counters are part of the online store even if no task reads them.
        self.context.get_operator(OdCounterOperator)
        if self.context.get_operator(ViewCatalog).accumulators:
            # A deployment without views does not compile their kernels.
            from curbcast.features.views.view_operator import ViewOperator

            self.context.get_operator(ViewOperator)
        if settings.demand_source != "trips":
            self.context.get_operator(OrderDemandOperator)
        self._bootstrap_operator = self.context.get_operator(BootstrapOperator)
        self.tasks = {
            name: get_task_class(name)(self.context) for name in TASK_SPECS if name in self.context.task_names
        }
        for name, task in self.tasks.items():
            self.context.required_features[name] = task.get_required_features(None)
        self._timer_listeners = {
            name: task.prediction_listener
            for name, task in self.tasks.items()
            if fires_timers and isinstance(task.prediction_listener, TimerListener)
        }
        self._readiness_gates = {
            name: ModelReadinessGate(self.context)
            for name, task in self.tasks.items()
            if task.declared_features.aggregations
        }
        self._feature_logs: list[FeatureLog] = []
        self._deployed_models: dict[str, DeployedModels] = {}
        # The topic and the remaining chunks of each long-running prediction. While there are any, the state must not
        # be checkpointed.
        self.pending_predictions: deque[tuple[str, Iterator[list[Prediction]]]] = deque()
        # Set while events are processed again. Predictions that were already published are then not returned.
        self.publication_history: PublicationHistory | None = None
        load_kernels()

    def register_disabled_tasks(self) -> None:
        """Register the tables of the tasks that are not running, so that their stored rows expire and are erased.

        Call this before the tables are loaded. Those tasks' operators receive no event.
        """
        topology = self.context.topology
        topology.disables_new_listeners = True
        for name in TASK_SPECS:
            if name not in self.tasks:
                get_task_class(name)(self.context)
        topology.disables_new_listeners = False

    def process_batch(
        self,
        batch: EventBatch,
        models: Mapping[str, DeployedModels],
        on_predictions: PredictionCallback = lambda *_: None,
        low_latency: bool = False,
    ) -> EngineOutputs:
        """Apply `batch` and score its requests with `models`, by task name. A task without models uses its fallback.

        `on_predictions` receives each task's records as soon as they are ready. With `low_latency`, a long-running
        prediction advances by one chunk only: call again until `pending_predictions` is empty.
        """
        self.deploy_models(models)
        if self._bootstrap_operator.pending_bootstraps:
            self._bootstrap_operator.apply_due_bootstraps(max(get_first_timestamp(batch), self.context.watermark_ms))
        scored = _ScoredEvents()
        self._event_dispatcher.apply_batch(batch, partial(self._fire_timers, scored))
        predictions: dict[str, list[Prediction]] = {}
        for name, task in self.tasks.items():
            self._score_queued_events(name, scored)
            if name in scored.events:
                predictions[task.spec.topic] = scored.records[name]
                if not task.is_long_running:
                    on_predictions(task.spec.topic, scored.records[name])
        if self.pending_predictions:
            for topic, records in self._advance_pending_predictions(low_latency):
                predictions.setdefault(topic, []).extend(records)
                on_predictions(topic, records)
        broadcast_updates = self.context.broadcast_updates
        self.context.broadcast_updates = []
        feature_logs = self._feature_logs
        self._feature_logs = []
        return EngineOutputs(
            predictions=predictions,
            rejected_events=self.take_rejected_events(),
            misrouted_pings=self._event_dispatcher.take_misrouted_pings(),
            broadcast_updates=broadcast_updates,
            scoring_events=dict(scored.events),
            feature_logs=feature_logs,
        )

    def apply_batch(self, batch: EventBatch) -> dict[str, list[Any]]:
        """Apply `batch` to the state, and return its requests and labels by task name, unscored, as training needs."""
        self._event_dispatcher.apply_batch(batch)
        return {name: events for name, task in self.tasks.items() if (events := task.scoring_queue.take_events())}

    def take_rejected_events(self) -> list[tuple[EventEnvelope, str]]:
        """Return the events that `apply_batch` rejected since the last call, each with the reason."""
        return self._event_dispatcher.take_rejected_events()

    def finish_restore(self, watermark_ms: int) -> None:
        """Resume at the checkpoint's `watermark_ms`. Call this once, after the tables are loaded."""
        self.context.watermark_ms = watermark_ms
        self.context.fleet.finish_restore()
        for listener in self.context.topology.restore_listeners:
            listener.on_restore()
        self._fleet_key_renderer.courier_renderer.defer_invalidated_couriers()

    def prepare_erasures(self, erasures: Iterable[ErasureRequest]) -> None:
        """Do in one pass the work that `erase_courier` would otherwise repeat for each of `erasures`."""
        self.context.fleet.unarchive_couriers([erasure.courier_id for erasure in erasures])

    def erase_courier(self, erasure: ErasureRequest, is_already_applied: bool) -> None:
        """Ignore the courier's events up to `erasure.ts`, and remove their rows unless `is_already_applied`."""
        fleet = self.context.fleet
        courier_id = erasure.courier_id
        fleet.record_erasure(courier_id, erasure.ts)
        if is_already_applied:
            return
        for listener in self.context.topology.erasure_listeners:
            listener.erase_courier(courier_id)
        fleet.erase_courier(courier_id)

    def apply_seed(self, seed: SeedRecord) -> None:
        """Pass `seed` to the operator that exported it, if that operator is running."""
        apply_seed_record(self.context, seed)

    def may_need_old_seed(self, seed: SeedRecord) -> bool:
        """Return whether `seed`, which was applied before, may be for a view that has only been declared since."""
        catalog = self.context.get_operator(ViewCatalog)
        return seed.feature == VIEWS_OPERATOR_NAME and bool(catalog.list_pending_backfills())

    def collect_online_store_updates(self, include_positions: bool = True, is_busy: bool = False) -> OnlineStoreUpdates:
        """Return the changes to the online store. Call this before taking the tables' changes.

        The costly geo set is updated only with `include_positions`. With `is_busy`, deferrable writes are throttled.
        """
        for write_back_listener in self.context.topology.write_back_listeners:
            write_back_listener.write_back_state()
        updates = OnlineStoreUpdates(is_busy)
        self._fleet_key_renderer.collect_updates(updates, include_positions)
        for listener in self.context.topology.online_store_listeners:
            listener.collect_updates(updates)
        return updates

    def list_document_keys(self) -> Iterator[str]:
        """Return the string keys that the online store must already have, given the restored tables."""
        return self._fleet_key_renderer.iter_order_keys()

    def schedule_key_rewrite(self, key: str) -> bool:
        """Have the online store's lost `key` written in full. Return False if the tables do not determine it."""
        if self._fleet_key_renderer.schedule_key_rewrite(key):
            return True
        return any(listener.schedule_key_rewrite(key) for listener in self.context.topology.online_store_listeners)

    def stores_published_values(self, task_name: str) -> bool:
        """Return whether the state of the task `task_name` holds values of the records that it published."""
        return isinstance(self.tasks[task_name].prediction_listener, PublishedPredictionListener)

    def discard_changes(self) -> None:
        """Forget the tracked changes. A caller that takes no checkpoints must do this regularly, to bound memory."""
        for table in self.context.tables.values():
            table.discard_changes()
        self.context.fleet.clear_invalidated_keys()

    def deploy_models(self, models: Mapping[str, DeployedModels]) -> Mapping[str, DeployedModels]:
        """Have the operators capture the features that `models` need. `process_batch` does this itself.

        Returns the models that serve, which exclude those that wait for a view's window.
        """
        for name, task in self.tasks.items():
            deployed_models = models.get(name, _FALLBACK_ONLY)
            if name in self._readiness_gates:
                deployed_models = self._readiness_gates[name].select_ready_models(deployed_models)
            if deployed_models is not self._deployed_models.get(name):
                self._deployed_models[name] = deployed_models
                self.context.required_features[name] = task.get_required_features(deployed_models)
                task.prepare_batch(deployed_models)
                self._event_dispatcher.update_batching()
                active_models = [deployed.active for deployed in self._deployed_models.values() if deployed.active]
                self._bootstrap_operator.set_bootstraps(
                    {model.model_id: model.bootstrap for model in active_models if model.bootstrap}
                )
        return self._deployed_models

    def _score_queued_events(self, task_name: str, scored: _ScoredEvents) -> None:
        task = self.tasks[task_name]
        if not (events := task.scoring_queue.take_events()):
            return
        scored.events[task_name] += events
        deployed_models = self._deployed_models[task_name]
        if task.is_long_running:
            outputs = task.process_events_in_chunks(events, deployed_models)
            self.pending_predictions.append((task.spec.topic, map(partial(self._deliver_results, task), outputs)))
        else:
            scored.records[task_name] += self._deliver_results(task, task.process_events(events, deployed_models))

    def _fire_timers(self, scored: _ScoredEvents, first_tick_ms: int, last_tick_ms: int) -> None:
        """Fire each timer that is due by `last_tick_ms` at its own tick, or at `first_tick_ms` if that is later."""
        listeners = self._timer_listeners.values()
        self._score_timer_tasks(scored)
        while (due_ms := self._find_next_timer_ms()) <= last_tick_ms:
            for listener in listeners:
                listener.on_timer(max(due_ms, first_tick_ms))
            # The requests of the last tick are scored with the events that follow it.
            if due_ms < last_tick_ms:
                self._score_timer_tasks(scored)

    def _score_timer_tasks(self, scored: _ScoredEvents) -> None:
        """One task's timer may request another's prediction, so all of them advance together."""
        for task_name in self._timer_listeners:
            self._score_queued_events(task_name, scored)

    def _find_next_timer_ms(self) -> int:
        return min(
            (listener.get_next_timer_ms() or NEVER for listener in self._timer_listeners.values()), default=NEVER
        )

    def _advance_pending_predictions(self, low_latency: bool) -> Iterator[tuple[str, list[Prediction]]]:
        # Predictions that pile up would delay every checkpoint, so several are always finished at once.
        stop_after_one_chunk = low_latency and len(self.pending_predictions) == 1
        while self.pending_predictions:
            topic, chunks = self.pending_predictions[0]
            records = next(chunks, None)
            if records is None:
                self.pending_predictions.popleft()
            elif records:
                yield topic, records
            if stop_after_one_chunk:
                return

    def _deliver_results[E, R](self, task: PredictionTask[E, R], output: TaskOutput[R]) -> list[Prediction]:
        """Pass the results in `output` to the operator that requested them, and return the records to publish."""
        listener = task.prediction_listener
        if output.results and listener:
            listener.on_predictions(output.results)
        if self.publication_history is None or not output.records:
            self._feature_logs += output.feature_logs
            return output.records
        records, repeats = self.publication_history.split_records(task.spec.name, output.records)
        new_ids = {record.id for record in records}
        self._feature_logs += [record for record in output.feature_logs if record.id in new_ids]
        counts = self.context.diagnostic_counts
        counts["predictions not published again"] += len(output.records) - len(records)
        if isinstance(listener, PublishedPredictionListener):
            for recomputed, published in repeats:
                listener.replace_prediction(recomputed, published)
                if published is None:
                    counts["published predictions that Kafka has deleted"] += 1
        return records
