"""`curbcast tail`: prints a topic's records as they arrive."""

import argparse

from curbcast.commands._argument_types import parse_positive_integer
from curbcast.models.registry import PREDICTION_TOPICS
from curbcast.schemas.settings import Settings

EXAMPLE = "curbcast tail pickup-etas --courier c17 --from-beginning"

_FILTER_OPTIONS = ("courier", "order", "request", "zone")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "topic",
        metavar="TOPIC",
        help=f"{', '.join(PREDICTION_TOPICS)}, feature-log, dead-letters or an input topic; the prefix is optional",
    )
    for name in _FILTER_OPTIONS:
        parser.add_argument(f"--{name}", action="append", metavar="ID", help=f"only this {name}; repeatable")
    parser.add_argument("--from-beginning", action="store_true", help="start at the oldest record, not at the next")
    parser.add_argument(
        "-n", "--count", "--limit", type=parse_positive_integer, metavar="N", help="exit after N records"
    )
    parser.add_argument("--no-follow", action="store_true", help="print the existing records, then exit")
    parser.add_argument("--json", action="store_true", help="JSON Lines on a terminal too, as in a pipe")


def run(args: argparse.Namespace, settings: Settings) -> None:
    from curbcast.terminal.tail import tail_topic

    filters = {name: set(ids) for name in _FILTER_OPTIONS if (ids := getattr(args, name))}
    tail_topic(
        settings,
        args.topic,
        filters,
        from_beginning=args.from_beginning or args.no_follow,
        follow=not args.no_follow,
        max_records=args.count,
        as_json=args.json,
    )
