"""`StateRegistry`: the state tables of one worker, by the name under which each is checkpointed."""

from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Unpack, override

from msgspec import Struct

from curbcast.features.state.indexed_table import IndexedStateTable
from curbcast.features.state.table import CheckpointedTable, MutableStateTable, StateTable, TableOptions
from curbcast.features.state.tiered_table import TieredTable


class StateRegistry(Mapping[str, CheckpointedTable]):
    """Only registered tables are checkpointed, restored and expired. They expire in the order of registration."""

    def __init__(self) -> None:
        self._tables: dict[str, CheckpointedTable] = {}

    @override
    def __getitem__(self, name: str) -> CheckpointedTable:
        return self._tables[name]

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._tables)

    @override
    def __len__(self) -> int:
        return len(self._tables)

    @override
    def values(self) -> ValuesView[CheckpointedTable]:
        return self._tables.values()

    def create_table[V](self, name: str, row_type: type[V], **options: Unpack[TableOptions[V]]) -> StateTable[V]:
        """Register and return a table `name` of immutable rows of `row_type`."""
        return self.register_table(StateTable(name, row_type, **options))

    def create_indexed_table[V](
        self,
        name: str,
        row_type: type[V],
        get_index_values: Callable[[V], tuple[str | None, ...]],
        **options: Unpack[TableOptions[V]],
    ) -> IndexedStateTable[V]:
        """Like `create_table`, with a secondary index on the values that `get_index_values` returns for a row."""
        return self.register_table(IndexedStateTable(name, row_type, get_index_values, **options))

    def create_tiered_table[V: Struct](
        self,
        name: str,
        row_type: type[V],
        get_index_values: Callable[[V], tuple[str | None, ...]],
        is_finished: Callable[[V, int], bool],
        **options: Unpack[TableOptions[V]],
    ) -> TieredTable[V]:
        """Like `create_indexed_table`. The rows that `is_finished` accepts move to a second table of pages."""
        table = self.register_table(TieredTable(name, row_type, get_index_values, is_finished, **options))
        self.register_table(table.archive)
        return table

    def create_mutable_table[V, R = object](
        self, name: str, row_type: type[V], **options: Unpack[TableOptions[V]]
    ) -> MutableStateTable[V, R]:
        """Register and return a table `name` of mutable rows of `row_type`. Annotate the result to choose `R`."""
        return self.register_table(MutableStateTable(name, row_type, **options))

    def register_table[T: CheckpointedTable](self, table: T) -> T:
        """Register and return `table`. Raise `ValueError` if its name is taken."""
        if table.name in self._tables:
            raise ValueError(f"a table named {table.name!r} is already registered")
        self._tables[table.name] = table
        return table
