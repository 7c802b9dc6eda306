"""Merges the state that a model version was trained with, so that a deployment does not start without history."""

from collections.abc import Mapping
from typing import override

from msgspec import Struct

from curbcast.features.context import ProcessingContext
from curbcast.features.listeners import SeedListener, WatermarkListener
from curbcast.features.operator import Operator
from curbcast.schemas.internal import SeedRecord


class Bootstrap(Struct, frozen=True):
    """The `seeds` of a training history that ends at `end_ms`."""

    end_ms: int
    seeds: list[SeedRecord]


def export_seed_records(context: ProcessingContext) -> list[SeedRecord]:
    """Return the seeds of all operators of `context`."""
    return [
        SeedRecord(listener.name, key, payload)
        for listener in context.topology.seed_listeners
        for key, payload in listener.export_seeds()
    ]


def apply_seed_record(context: ProcessingContext, seed: SeedRecord) -> None:
    """Pass `seed` to the operator of `context` that exported it, if that operator is running."""
    listener = context.topology.get_listener(seed.feature)
    if isinstance(listener, SeedListener):
        listener.apply_seed(seed.key, seed.payload)


class BootstrapOperator(Operator, WatermarkListener):
    """Applies each bootstrap once, when event time reaches its end, so that no earlier prediction sees it."""

    name = "bootstraps"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        # Both by model id.
        self._applied_end_times_ms = context.tables.create_table("bootstraps", int)
        self.pending_bootstraps: dict[str, Bootstrap] = {}

    def set_bootstraps(self, bootstraps: Mapping[str, Bootstrap]) -> None:
        """Replace the pending bootstraps with those of `bootstraps`, by model id, that the state does not include."""
        self.pending_bootstraps = {
            model_id: bootstrap
            for model_id, bootstrap in bootstraps.items()
            if model_id not in self._applied_end_times_ms
        }

    def apply_due_bootstraps(self, ts: int) -> None:
        """Apply the pending bootstraps that end at or before the event time `ts`."""
        for model_id, bootstrap in list(self.pending_bootstraps.items()):
            if bootstrap.end_ms <= ts:
                for seed in bootstrap.seeds:
                    apply_seed_record(self.context, seed)
                self._applied_end_times_ms.put_row(model_id, bootstrap.end_ms)
                del self.pending_bootstraps[model_id]

    @override
    def on_watermark(self, watermark_ms: int) -> None:
        self.apply_due_bootstraps(watermark_ms)
