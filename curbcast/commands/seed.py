"""`curbcast seed`: sends summaries of history to the workers through the control topic."""

import argparse
from datetime import datetime

from curbcast.commands._table_options import add_table_options, build_history
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings, parse_duration_ms

EXAMPLE = "curbcast seed --trips trips.parquet --orders orders.parquet --timezone America/Chicago"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_table_options(parser)
    parser.add_argument("--until", metavar="TIME", help="ignore data from this time on (default: now)")


def run(args: argparse.Namespace, settings: Settings) -> None:
    from curbcast.schemas.internal import CONTROL_TOPIC
    from curbcast.schemas.tables import parse_time
    from curbcast.streams.kafka.control_topic import send_control_records
    from curbcast.streams.kafka.topics import ensure_topics
    from curbcast.streams.seeding import compute_seeds
    from curbcast.streams.source.wall_clock import get_wall_clock_ms

    # One row with a far-future timestamp would advance the watermark and expire all the others.
    max_timestamp_ms = get_wall_clock_ms() + parse_duration_ms(settings.max_future)
    until_ms = min(max_timestamp_ms, parse_time(args.until, settings)) if args.until else max_timestamp_ms
    batches = build_history(args, settings).iter_batches(until_ms)
    ensure_topics(settings, [CONTROL_TOPIC])
    result = compute_seeds(batches, settings)
    if not result.seeds:
        raise CurbcastError("the tables give nothing to seed; rows from --until on, or in the future, are not used")
    send_control_records(settings, result.seeds)
    end_time = datetime.fromtimestamp(result.watermark_ms / 1000, result.timezone)
    topic = settings.topic(CONTROL_TOPIC)
    print(f"Sent {len(result.seeds):,} summaries of history up to {end_time:%Y-%m-%d %H:%M %Z} to {topic}")
    for reason, count in result.warning_counts.items():
        print(f"{count:,} {reason}")
    if result.watermark_ms < max_timestamp_ms - parse_duration_ms(settings.keep_demand):
        print(f"That is longer ago than `keep_demand` ({settings.keep_demand}): today's events will expire it.")
