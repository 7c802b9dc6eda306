"""Extracts records in which only an extra field is unreadable, as a lone surrogate or a number such as 1e999 is."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, override

from curbcast.schemas.decoding.field_extractor import Column, ExtractedColumns, FieldExtractor
from curbcast.schemas.decoding.schema_registry import RegistryDeserializer
from curbcast.schemas.skip_rules import FieldPath

# Replaces an unreadable value. No field accepts an array, so its conversion counts it as invalid.
_INVALID_VALUE: list[Any] = []


class LenientExtractor(FieldExtractor):
    """A `FieldExtractor` that rejects no record for its value at one of `optional_paths`, which are among `paths`."""

    def __init__(
        self, paths: Collection[FieldPath], envelopes: Sequence[FieldPath], optional_paths: Collection[FieldPath]
    ) -> None:
        super().__init__(paths, envelopes)
        self._optional_paths = [path for path in dict.fromkeys(paths) if path in optional_paths]
        self._required_paths = [path for path in paths if path not in optional_paths]

    @override
    def extract_columns(self, values: list[Any], registry: RegistryDeserializer | None = None) -> ExtractedColumns:
        extracted = super().extract_columns(values, registry)
        if not (extracted.errors and self._optional_paths):
            return extracted
        required = self._required_extractor.extract_columns(values, registry)
        if len(required.errors) == len(extracted.errors):
            return extracted
        readable_indexes = extracted.get_record_indexes()
        retried_indexes = sorted(set(required.get_record_indexes()).difference(readable_indexes))
        for path in self._optional_paths:
            values_by_index = dict(zip(readable_indexes, extracted.columns[path], strict=True))
            retried_column = self._extract_path(path, [values[index] for index in retried_indexes], registry)
            values_by_index.update(zip(retried_indexes, retried_column, strict=True))
            required.columns[path] = list(map(values_by_index.__getitem__, required.get_record_indexes()))
        return required

    def _extract_path(self, path: FieldPath, values: list[Any], registry: RegistryDeserializer | None) -> Column:
        extracted = self._extractors_by_path[path].extract_columns(values, registry)
        values_by_index = dict(zip(extracted.get_record_indexes(), extracted.columns[path], strict=True))
        return [values_by_index.get(index, _INVALID_VALUE) for index in range(len(values))]

    @cached_property
    def _required_extractor(self) -> FieldExtractor:
        return FieldExtractor(self._required_paths, self._envelopes)

    @cached_property
    def _extractors_by_path(self) -> dict[FieldPath, FieldExtractor]:
        return {path: FieldExtractor([path], self._envelopes) for path in self._optional_paths}
