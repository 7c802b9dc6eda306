"""Deduplicates the events of declared sources by their optional id, and passes them to their listeners."""

from curbcast.features.context import ProcessingContext
from curbcast.features.fleet.seen_ids import SeenIds
from curbcast.schemas.batch import EMIT_ONLY, ReplayMode
from curbcast.schemas.events import SourceEvent


class SourceProcessor:
    def __init__(self, context: ProcessingContext) -> None:
        self._fleet = context.fleet
        self._listeners = context.topology.source_listeners
        self._seen_ids_by_source = {
            name: SeenIds(context, table_name=f"source-{name}-ids", filter_name=f"source-{name}")
            for name in context.definitions.source_names
        }

    def apply_event(self, event: SourceEvent, replay_mode: ReplayMode | None) -> None:
        """Pass `event` to the listeners, unless it is a duplicate or erased, or `replay_mode` is `EMIT_ONLY`."""
        if replay_mode is EMIT_ONLY:
            return
        if self._fleet.erased_couriers and self._fleet.is_erased(event.courier_id or "", event.ts):
            return
        if event.id is None or self._seen_ids_by_source[event.source].add_id(event.id, event.ts):
            for listener in self._listeners:
                listener.update_on_source_event(event)
