"""Replays history through the engine, without scoring, to export the operators' state as seeds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from zoneinfo import ZoneInfo

from curbcast.features.bootstrap import export_seed_records
from curbcast.schemas.batch import EventBatch
from curbcast.schemas.internal import SeedRecord
from curbcast.schemas.settings import Settings
from curbcast.streams.engine import Engine


@dataclass(frozen=True)
class SeedingResult:
    """`watermark_ms` is the end of the history. `warning_counts` counts rejected and skipped input, by reason."""

    seeds: list[SeedRecord]
    watermark_ms: int
    timezone: ZoneInfo
    warning_counts: Counter[str]


def compute_seeds(batches: Iterable[EventBatch], settings: Settings) -> SeedingResult:
    """Apply `batches`, and return the seeds of the operators that the tasks enabled in `settings` use."""
    engine = Engine(settings)
    context = engine.context
    warning_counts: Counter[str] = Counter()
    for batch in batches:
        engine.apply_batch(batch)
        engine.discard_changes()
        warning_counts.update(f"events refused: {reason}" for _, reason in engine.take_rejected_events())
    for name, count in context.diagnostic_counts.items():
        if not name.startswith("expired"):
            warning_counts[name] += count
    return SeedingResult(export_seed_records(context), context.watermark_ms, context.calendar.timezone, warning_counts)
