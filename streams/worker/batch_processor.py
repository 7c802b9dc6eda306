"""Runs the engine on one input batch, publishes its outputs, and isolates records that make it fail."""

import logging
from collections.abc import Mapping

from msgspec.structs import replace

from curbcast.models.task import DeployedModels
from curbcast.schemas.batch import EMIT_ONLY, STATE_ONLY, EventBatch, EventEnvelope, get_sort_key
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.events import Ping
from curbcast.schemas.internal import ControlRecord, ErasureRequest
from curbcast.schemas.ping_columns import NO_PINGS, build_ping_columns
from curbcast.streams.checkpoint.offset_tracker import OffsetTracker
from curbcast.streams.checkpoint.rollback import RollbackReplay
from curbcast.streams.engine import Engine, EngineOutputs
from curbcast.streams.kafka.clients import KafkaUnavailable
from curbcast.streams.kafka.records import KafkaRecord
from curbcast.streams.kafka.sink import KafkaSink
from curbcast.streams.source.event_group import RecordReference
from curbcast.streams.source.input_batch import InputBatch
from curbcast.streams.source.partition_buffer import BROADCAST_EVENTS, PartitionBuffer
from curbcast.streams.source.poison_records import EngineFailed, PoisonRecordTracker
from curbcast.streams.worker.stats import WorkerStats

log = logging.getLogger("curbcast.worker")

type ModelsByTask = Mapping[str, DeployedModels]


class BatchProcessor:
    def __init__(
        self,
        engine: Engine,
        offset_tracker: OffsetTracker,
        rollback_replay: RollbackReplay,
        sink: KafkaSink,
        poison_tracker: PoisonRecordTracker,
        stats: WorkerStats,
    ) -> None:
        self._engine = engine
        self._offset_tracker = offset_tracker
        self._rollback_replay = rollback_replay
        self._sink = sink
        self._poison_tracker = poison_tracker
        self._stats = stats
        self._buffers = {(buffer.topic, buffer.partition): buffer for buffer in offset_tracker.partition_buffers}

    def process_batch(self, input_batch: InputBatch, models: ModelsByTask) -> None:
        """Apply `input_batch`, score it with `models`, and publish the outputs.

        Raises `EngineFailed` after recording in the poison tracker how the records must be retried.
        """
        if input_batch.ping_records is not None:
            # A failure in a pending prediction would otherwise be attributed to a record of this batch.
            self.flush_pending_predictions(models)
        for record, reason in input_batch.rejected_records:
            self._reject_record(record, reason)
        if input_batch.corrected_ping_count:
            self._engine.context.diagnostic_counts["pings from a fast clock"] += input_batch.corrected_ping_count
        for field_name, value_count in input_batch.invalid_value_counts:
            self._engine.context.diagnostic_counts[f"invalid values of {field_name}"] += value_count
        if input_batch.control_records:
            self._apply_control_records(input_batch.control_records)
        batch = self._build_event_batch(input_batch)
        self._rollback_replay.start_batch(input_batch, batch)
        low_latency = not input_batch.read_position.is_catching_up
        if input_batch.ping_records is not None:
            self._process_individually(batch, input_batch.ping_records, models)
        elif not input_batch.offset_ranges:
            self._advance_watermark(batch.watermark_ms, models, low_latency)
        else:
            try:
                outputs = self._engine.process_batch(batch, models, self._sink.publish_predictions, low_latency)
            except KafkaUnavailable:
                raise
            except Exception as error:
                log.exception("a batch failed; its records will be retried one at a time")
                self._poison_tracker.mark_batch_failed(input_batch.offset_ranges)
                raise EngineFailed from error
            self._publish_outputs(outputs, input_batch.first_published_at_ms)
        for offset_range in input_batch.offset_ranges:
            self._stats.event_counts[offset_range.topic] += offset_range.event_count
        self._rollback_replay.finish_batch(input_batch.read_position)

    def flush_pending_predictions(self, models: ModelsByTask) -> None:
        """Finish and publish the predictions that are made in chunks. Call it before taking a checkpoint."""
        if self._engine.pending_predictions:
            self._advance_watermark(0, models)

    def _build_event_batch(self, input_batch: InputBatch) -> EventBatch:
        envelopes = input_batch.build_envelopes()
        get_replay_mode = self._offset_tracker.get_replay_mode
        is_replay = any(
            get_replay_mode(self._buffers[offset_range.topic, offset_range.partition], offset_range.first_offset)
            for offset_range in input_batch.offset_ranges
        )
        if is_replay:
            for envelope in envelopes:
                envelope.replay_mode = get_replay_mode(self._get_buffer(envelope.source), envelope.source.offset)
        if self._offset_tracker.reemit_until_ms:
            envelopes += self._split_possible_resends(envelopes)
        envelopes.sort(key=get_sort_key)
        return EventBatch(input_batch.build_pings(), envelopes, input_batch.read_position.watermark_ms)

    def _split_possible_resends(self, envelopes: list[EventEnvelope]) -> list[EventEnvelope]:
        """Make each of `envelopes` that a truncation may have removed `STATE_ONLY`, and return its `EMIT_ONLY` half.

        The state may have such an event, and would then drop it as a duplicate although nothing was published for it.
        """
        emit_envelopes = []
        for envelope in envelopes:
            if (
                envelope.ts <= self._offset_tracker.reemit_until_ms
                and envelope.replay_mode is None
                and self._get_buffer(envelope.source).topic_kind == BROADCAST_EVENTS
            ):
                envelope.replay_mode = STATE_ONLY
                emit_envelopes.append(replace(envelope, replay_mode=EMIT_ONLY))
        return emit_envelopes

    def _apply_control_records(self, control_records: list[tuple[ControlRecord, KafkaRecord]]) -> None:
        self._engine.prepare_erasures(
            event
            for event, record in control_records
            if isinstance(event, ErasureRequest)
            and not self._offset_tracker.is_already_processed(self._get_buffer(record), record.offset)
        )
        for event, record in control_records:
            self._apply_control_record(event, record)

    def _apply_control_record(self, event: ControlRecord, record: KafkaRecord) -> None:
        if failure := self._poison_tracker.get_failure(record):
            self._publish_dead_letter(record, failure.reason)
            return
        buffer = self._get_buffer(record)
        is_replay = self._offset_tracker.get_replay_mode(buffer, record.offset) is EMIT_ONLY
        try:
            if isinstance(event, ErasureRequest):
                self._sink.add_erasure(event)
                self._engine.erase_courier(event, self._offset_tracker.is_already_processed(buffer, record.offset))
            elif not is_replay or self._engine.may_need_old_seed(event):
                self._engine.apply_seed(event)
        except Exception as error:
            self._mark_failed(record, error, is_skipped=True)
            raise EngineFailed from error

    def _process_individually(self, batch: EventBatch, ping_records: list[KafkaRecord], models: ModelsByTask) -> None:
        events: list[tuple[Ping | EventEnvelope, KafkaRecord]] = list(
            zip(batch.pings.list_pings(), ping_records, strict=True)
        )
        events += [(envelope, envelope.source.load_record()) for envelope in batch.envelopes]
        for event, record in sorted(events, key=lambda pair: pair[0].ts):
            self._advance_watermark(min(event.ts, batch.watermark_ms), models)
            self._process_event(event, record, models)
        self._advance_watermark(batch.watermark_ms, models)

    def _process_event(self, event: Ping | EventEnvelope, record: KafkaRecord, models: ModelsByTask) -> None:
        failure = self._poison_tracker.get_failure(record)
        if failure:
            self._publish_dead_letter(record, failure.reason)
            if failure.is_skipped or not isinstance(event, EventEnvelope) or event.replay_mode:
                return
            event.replay_mode = STATE_ONLY
        batch = (
            EventBatch(NO_PINGS, [event], 0)
            if isinstance(event, EventEnvelope)
            else EventBatch(build_ping_columns([event]), [], 0)
        )
        try:
            outputs = self._engine.process_batch(batch, models, self._sink.publish_predictions)
        except KafkaUnavailable:
            raise
        except Exception as error:
            self._mark_failed(record, error, is_skipped=failure is not None)
            raise EngineFailed from error
        self._publish_outputs(outputs)

    def _advance_watermark(self, watermark_ms: int, models: ModelsByTask, low_latency: bool = False) -> None:
        empty_batch = EventBatch(NO_PINGS, [], watermark_ms)
        try:
            outputs = self._engine.process_batch(empty_batch, models, self._sink.publish_predictions, low_latency)
        except KafkaUnavailable:
            raise
        except Exception as error:
            log.exception("the engine failed while its watermark advanced")
            raise CurbcastError(f"the engine failed outside any record, and nothing was skipped: {error}") from error
        self._publish_outputs(outputs)

    def _mark_failed(self, record: KafkaRecord, error: Exception, is_skipped: bool) -> None:
        log.exception("%s partition %d offset %d failed", *record.location)
        self._poison_tracker.mark_failed(record, error, is_skipped)

    def _publish_outputs(self, outputs: EngineOutputs, published_at_ms: int = 0) -> None:
        """Publish everything but the predictions, which the engine has already passed to the sink."""
        self._sink.publish_relay_records(outputs)
        if outputs.feature_logs:
            self._sink.publish_feature_logs(outputs.feature_logs)
        for envelope, reason in outputs.rejected_events:
            self._reject_record(envelope.source.load_record(), reason)
        if outputs.predictions:
            self._stats.record_predictions(outputs.predictions, published_at_ms)

    def _get_buffer(self, record: KafkaRecord | RecordReference) -> PartitionBuffer:
        return self._buffers[record.topic, record.partition]

    def _reject_record(self, record: KafkaRecord, reason: str) -> None:
        if self._offset_tracker.should_send_dead_letter(self._get_buffer(record), record.offset):
            self._publish_dead_letter(record, reason)

    def _publish_dead_letter(self, record: KafkaRecord, reason: str) -> None:
        self._sink.publish_dead_letter(record, reason)
        self._stats.record_rejection(reason)
