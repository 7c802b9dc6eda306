"""Sends requests to the query API of any running worker."""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from http import HTTPStatus
from typing import Any
from urllib.parse import urlencode

import msgspec
import urllib3

from curbcast.schemas.queries import PREFIX_HEADER, QueryError, build_unavailable_error
from curbcast.schemas.settings import Settings
from curbcast.schemas.state import WorkerHealth

# Epoch milliseconds or seconds, ISO 8601 text, or a datetime. Without an offset it is in the workers' `timezone`.
type Time = int | float | str | datetime

_TIMEOUT = urllib3.Timeout(connect=1, read=5)
_MAX_IDLE_CONNECTIONS = 16
_NO_ADDRESS_PREFIXES = ("off", "0.0.0.0:")


class _ErrorBody(msgspec.Struct):
    detail: str


class QuerySender:
    """Tries the last address that answered, then the `api` setting, then the workers that `list_workers` returns."""

    def __init__(self, settings: Settings, list_workers: Callable[[], list[WorkerHealth]]) -> None:
        self._list_workers = list_workers
        self._configured_address = None if settings.api.startswith(_NO_ADDRESS_PREFIXES) else settings.api
        self._last_address: str | None = None
        headers = {PREFIX_HEADER: settings.prefix, "content-type": "application/json"}
        if settings.api_token:
            headers["authorization"] = f"Bearer {settings.api_token}"
        self._pool = urllib3.PoolManager(
            headers=headers, timeout=_TIMEOUT, retries=False, maxsize=_MAX_IDLE_CONNECTIONS
        )

    def post_fields(self, path: str, fields: Mapping[str, Any]) -> bytes:
        """Post those `fields` that are not None to `path`, and return the response's body. Raises `QueryError`."""
        return self._send_request("POST", path, msgspec.json.encode(_drop_missing_values(fields)))

    def get_with_parameters(self, path: str, parameters: Mapping[str, Any]) -> bytes:
        """Get `path` with those `parameters` that are not None, and return the response's body. Raises `QueryError`."""
        return self._send_request("GET", f"{path}?{urlencode(msgspec.to_builtins(_drop_missing_values(parameters)))}")

    def close(self) -> None:
        self._pool.clear()

    def _send_request(self, method: str, target: str, body: bytes | None = None) -> bytes:
        tried_addresses: list[str] = []
        for address in self._iter_addresses():
            if address is None or address in tried_addresses:
                continue
            tried_addresses.append(address)
            try:
                response = self._pool.urlopen(method, f"http://{address}{target}", body=body, redirect=False)
            except urllib3.exceptions.HTTPError:
                continue
            if response.headers.get("server") != "curbcast" or response.status == HTTPStatus.MISDIRECTED_REQUEST:
                continue
            self._last_address = address
            if response.status != HTTPStatus.OK:
                raise QueryError(response.status, msgspec.json.decode(response.data, type=_ErrorBody).detail)
            return response.data
        raise build_unavailable_error(f"no worker answers queries; tried {', '.join(tried_addresses) or 'no address'}")

    def _iter_addresses(self) -> Iterator[str | None]:
        yield self._last_address
        yield self._configured_address
        for worker in sorted(self._list_workers(), key=lambda worker: -worker.written_at):
            yield worker.api


def _drop_missing_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
