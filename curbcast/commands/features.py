"""`curbcast features`: checks the declared features, and lists the features of each model."""

import argparse

import msgspec

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings

EXAMPLE = "curbcast features features.toml --predict pickup-eta"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", nargs="?", metavar="FILE", help="the features file (default: the setting `features`)")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run(args: argparse.Namespace, settings: Settings) -> None:
    from curbcast.offline.feature_listing import build_feature_listing

    if args.file is not None:
        if getattr(args, "features", None) not in (None, args.file):
            raise CurbcastError("give either FILE or --features")
        settings = msgspec.structs.replace(settings, features=args.file)
    listing = build_feature_listing(settings)
    if args.json:
        print(msgspec.json.format(msgspec.json.encode(listing)).decode())
        return
    for model_name, entries in listing.models.items():
        declared_count = sum(entry.source != "built-in" for entry in entries)
        print(f"{model_name}: {len(entries)} features, {declared_count} of them declared")
        name_width = max((len(entry.name) for entry in entries), default=0)
        for entry in entries:
            print(f"  {entry.name:{name_width}}  {entry.source:8}  {entry.definition}")
        print()
    if listing.unused:
        print(f"Declared, but taken by none of these models: {', '.join(listing.unused)}")
    if settings.features is not None:
        print(f"{settings.features} is valid.")
