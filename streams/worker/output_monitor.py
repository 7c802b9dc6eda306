"""Sends again the outputs and relay records that Kafka acknowledged and then lost in a log truncation.

A log loses records only when its leader fails or changes. After such an event, the topic's tail is compared with the
`ResendBuffer` by value, so the sink tracks no offsets.
"""

import logging
from contextlib import closing

from confluent_kafka import TopicPartition
from confluent_kafka.admin import ListOffsetsResultInfo

from curbcast.schemas.internal import CITY_RELAY_TOPIC, PING_RELAY_TOPIC
from curbcast.schemas.settings import MINUTE, Settings
from curbcast.streams.kafka.clients import KAFKA_TIMEOUT_S, make_admin_client, make_consumer, translate_kafka_errors
from curbcast.streams.kafka.partition_probe import query_end_offsets, refresh_leaders
from curbcast.streams.kafka.records import PartitionKey
from curbcast.streams.kafka.resend_buffer import ResendBuffer
from curbcast.streams.kafka.sink import KafkaSink
from curbcast.streams.kafka.topic_reader import TopicReader
from curbcast.streams.kafka.topics import list_output_topics
from curbcast.streams.source.wall_clock import get_wall_clock_ms
from curbcast.streams.worker.partition_monitor import PartitionMonitor

log = logging.getLogger("curbcast.worker")

# With `LogAppendTime`, timestamps come from the broker's clock. A larger skew only causes duplicates.
_CLOCK_MARGIN_MS = MINUTE
_DELIVERY_POLL_TIMEOUT_S = 0.1


class OutputMonitor:
    def __init__(self, settings: Settings, partition_monitor: PartitionMonitor) -> None:
        self.resend_buffer = ResendBuffer()
        self._settings = settings
        self._produced_topics = (*list_output_topics(settings), PING_RELAY_TOPIC, CITY_RELAY_TOPIC)
        self._partition_monitor = partition_monitor
        self._admin_client = make_admin_client(settings)
        self._log_ends: dict[PartitionKey, ListOffsetsResultInfo] = {}
        # The topics, without the prefix, that may have lost records since they were last compared.
        self._unverified_topics: set[str] = set()

    def check_outputs(self) -> None:
        """Probe the produced topics, and resend what they have lost. Blocks, and raises `KafkaUnavailable`."""
        # Serve the client's log queue, which would otherwise grow throughout an outage.
        self._admin_client.poll(0)
        partitions_by_topic = {
            topic: self._partition_monitor.list_partitions(self._settings.topic(topic))
            for topic in self._produced_topics
        }
        # One partition without a leader fails a whole request.
        log_ends = query_end_offsets(self._admin_client, filter(None, partitions_by_topic.values()))
        changed_topics = {
            topic
            for topic, partitions in partitions_by_topic.items()
            if any(self._may_have_lost_records(key, log_ends.get(key)) for key in partitions)
        }
        self._log_ends = log_ends
        self._unverified_topics |= changed_topics
        refresh_leaders(self._admin_client, map(self._settings.topic, changed_topics))
        # Waiting for a probe without changes lets the sink's own retries finish first.
        for topic in sorted(self._unverified_topics - changed_topics):
            self._resend_lost_records(topic, partitions_by_topic[topic])
            self._unverified_topics.remove(topic)
        if not self._unverified_topics:
            self.resend_buffer.expire_batches(get_wall_clock_ms())

    def _may_have_lost_records(self, key: PartitionKey, log_end: ListOffsetsResultInfo | None) -> bool:
        """`log_end` is None if the leader of the partition `key` did not respond."""
        if log_end is None:
            return True
        previous_end = self._log_ends.get(key, log_end)
        return bool(log_end.leader_epoch != previous_end.leader_epoch or log_end.offset < previous_end.offset)

    def _resend_lost_records(self, topic: str, partitions: list[PartitionKey]) -> None:
        if not (batches := self.resend_buffer.list_batches(topic)):
            return
        value_hashes = self._read_value_hashes(topic, partitions, batches[0].sent_at_ms - _CLOCK_MARGIN_MS)
        lost_batches = []
        for batch in batches:
            if records := [record for record in batch.iter_records() if hash(record[0]) not in value_hashes]:
                value_hashes.update(hash(value) for value, _ in records)
                if topic == PING_RELAY_TOPIC:
                    records = [(self.resend_buffer.remove_erased_pings(value), key) for value, key in records]
                lost_batches.append((batch.partition, records))
        if not lost_batches:
            return
        with closing(KafkaSink(self._settings)) as sink:
            for partition, records in lost_batches:
                sink.produce_records(topic, records, partition)
            deliveries = sink.rotate_delivery_tracker()
            while not deliveries.is_complete():
                sink.poll_delivery_reports(_DELIVERY_POLL_TIMEOUT_S)
        record_count = sum(len(records) for _, records in lost_batches)
        log.warning("%s lacked %d record(s) after a leader failure; they were sent again", topic, record_count)

    def _read_value_hashes(self, topic: str, partitions: list[PartitionKey], since_ms: int) -> set[int]:
        """Return the hashes of the values in `partitions` of `topic`, from the Kafka timestamp `since_ms` on."""
        queries = [TopicPartition(*key, since_ms) for key in partitions]
        with closing(make_consumer(self._settings)) as consumer, translate_kafka_errors(f"cannot read {topic}"):
            results = consumer.offsets_for_times(queries, KAFKA_TIMEOUT_S)
        # The offset is negative if no record is that recent.
        start_offsets = {result.partition: result.offset for result in results if result.offset >= 0}
        reader = TopicReader(self._settings, self._settings.topic(topic), start_offsets=start_offsets, tail_count=0)
        with closing(reader):
            return {hash(message.value()) for message in reader.iter_messages()}
