"""`curbcast publish`: sends history tables to Kafka."""

import argparse
import math
import sys

from curbcast.commands._table_options import add_table_options, build_history
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings

EXAMPLE = "curbcast publish --orders orders.parquet --pings 'pings/*.csv.gz' --speed 60"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--speed", type=float, metavar="X", help="X times real time (default: as fast as possible)")
    parser.add_argument("--until", metavar="TIME", help="send only the events before this time")
    add_table_options(parser)


def run(args: argparse.Namespace, settings: Settings) -> None:
    from itertools import chain, islice

    from curbcast.schemas.catalog import get_topic_name
    from curbcast.schemas.definitions import load_feature_definitions
    from curbcast.schemas.tables import parse_time
    from curbcast.streams.kafka.clients import fetch_cluster_metadata
    from curbcast.streams.kafka.topics import ensure_topics, is_built_in_broker
    from curbcast.transfer.publishing import count_dropped_records, fetch_partition_bounds, publish_batches

    if args.od_counts:
        raise CurbcastError("counts are not events, so --od-counts cannot be published: `curbcast seed` loads them")
    if args.speed is not None and not 0 < args.speed < math.inf:
        raise CurbcastError(f"--speed must be a number above 0, not {args.speed}")
    tables = build_history(args, settings).tables
    load_feature_definitions(settings).validate_source_names(tables.sources)
    topic_names = {table: get_topic_name(table) for table in tables.table_names}
    if not topic_names:
        raise CurbcastError("name at least one table: --pings, --orders, --trips, --reports or --source")
    _check_mapping_compatibility(topic_names, settings)
    until_ms = None if args.until is None else parse_time(args.until, settings)
    # Reading the first batch rejects an invalid file before any topic is created.
    batches = build_history(args, settings).iter_batches(until_ms)
    first_batches = list(islice(batches, 1))
    ensure_topics(settings, topic_names.values())
    topics = [settings.topic(topic_name) for topic_name in topic_names.values()]
    initial_bounds = {}
    if is_built_in_broker(fetch_cluster_metadata(settings).cluster_id):
        initial_bounds = fetch_partition_bounds(settings, topics)
    sent_counts = publish_batches(chain(first_batches, batches), settings, args.speed)
    for topic in topics:
        print(f"{topic}: {sent_counts[topic]:,} events published")
    if not initial_bounds:
        return
    if dropped_count := count_dropped_records(initial_bounds, fetch_partition_bounds(settings, topics)):
        _print_note(
            f"the built-in broker keeps 5 MB of a partition, and has dropped the first {dropped_count:,} of these. "
            "A worker has them only if it was consuming at the time: pace with --speed, or use Apache Kafka"
        )


def _check_mapping_compatibility(topic_names: dict[str, str], settings: Settings) -> None:
    """Events are sent in the native layout. Raise or warn if a worker with this mapping would misread or miss them."""
    from curbcast.schemas.mapping import load_table_mappings

    mappings = load_table_mappings(settings)
    tables_by_topic = {mapping.topic: table for table, mapping in mappings.items()}
    for table, topic_name in topic_names.items():
        native_topic = settings.topic(topic_name)
        if native_topic in tables_by_topic:
            raise CurbcastError(
                f"the mapping's [{tables_by_topic[native_topic]}] gives {native_topic} another layout, so workers "
                "would misread what is published there: use another --prefix"
            )
        if mapped_topic := mappings[table].topic:
            _print_note(
                f"a worker with this mapping reads {mapped_topic}; "
                f"one without it reads these events, from {native_topic}"
            )


def _print_note(text: str) -> None:
    print(f"note: {text}", file=sys.stderr)
