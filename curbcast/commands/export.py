"""`curbcast export`: writes the input topics as history tables."""

import argparse
import shlex
from functools import partial
from typing import TYPE_CHECKING

from curbcast.schemas.errors import CurbcastError, escape_control_characters
from curbcast.schemas.settings import Settings

if TYPE_CHECKING:
    from curbcast.transfer.exporting import ExportSummary

EXAMPLE = "curbcast export --out history"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", metavar="DIR", required=True, help="the output directory or URL; a later export appends to it"
    )


def run(args: argparse.Namespace, settings: Settings) -> None:
    if table_arguments := export_topics(settings, args.out):
        print(escape_control_characters(f"The tables: {shlex.join(table_arguments)}"))


def export_topics(settings: Settings, output_directory: str) -> list[str]:
    """Export the input topics to `output_directory`, print their counts, and return the table options."""
    from contextlib import closing

    from curbcast.offline.progress import create_progress_bar
    from curbcast.schemas.catalog import TABLE_NAMES
    from curbcast.schemas.decoding import build_topic_decoders
    from curbcast.streams.kafka.clients import fetch_cluster_metadata
    from curbcast.streams.kafka.control_topic import read_erasures
    from curbcast.transfer.export_directory import ExportDirectory
    from curbcast.transfer.exporting import export_table

    decoders = {decoder.table: decoder for decoder in build_topic_decoders(settings).values()}
    existing_topics = fetch_cluster_metadata(settings).topics
    if not any(decoder.topic in existing_topics for decoder in decoders.values()):
        raise CurbcastError(f"Kafka has none of the topics {', '.join(decoder.topic for decoder in decoders.values())}")
    erasures = read_erasures(settings)
    table_arguments: list[str] = []
    with closing(ExportDirectory(output_directory)) as directory:
        if changed_count := directory.apply_erasures(erasures):
            print(f"Removed erased couriers from {changed_count:,} earlier files.")
        for table, decoder in decoders.items():
            if decoder.topic not in existing_topics:
                print(f"{decoder.topic}: no such topic")
                directory.ensure_table(table)
                continue
            with create_progress_bar() as progress:
                on_records = partial(progress.advance, progress.add_task(f"records of {decoder.topic}", total=None))
                summary = export_table(table, decoder, settings, directory, erasures, on_records)
            directory.ensure_table(table)
            _print_summary(decoder.topic, summary)
            if location := directory.find_table_location(table):
                table_arguments += (
                    [f"--{table}", location] if table in TABLE_NAMES else ["--source", f"{table}={location}"]
                )
    return table_arguments


def _print_summary(topic: str, summary: ExportSummary) -> None:
    print(f"{topic}: {summary.record_count:,} new records, {summary.row_count:,} rows")
    for reason, count in summary.rejected_counts.most_common():
        print(escape_control_characters(f"  {count:,} rejected: {reason}"))
    for field_name, count in summary.invalid_value_counts.most_common():
        print(f"  {count:,} invalid values of {field_name} are missing")
    if summary.lost_record_count:
        print(f"  {summary.lost_record_count:,} were dropped by Kafka since the last export: export more often")
