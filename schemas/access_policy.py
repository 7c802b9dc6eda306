"""The checks of `Host`, `Origin` and the bearer token that the dashboard and the query API share."""

import re
from collections.abc import Mapping
from hmac import compare_digest
from http import HTTPStatus
from ipaddress import ip_address
from typing import NamedTuple

from curbcast.schemas.errors import CurbcastError

_LOOPBACK_HOSTS = {"localhost", "127.0.0.1", "::1"}
_HOST_PATTERN = re.compile(r"(?:(?P<name>[\w.-]+)|\[(?P<ipv6>[0-9a-f:.]+)\])(?::\d{1,5})?", re.ASCII)
_TOKEN_PATTERN = re.compile(r"[!-~]{16,}")


class Refusal(NamedTuple):
    """The error response to a request."""

    status: HTTPStatus
    detail: str
    headers: Mapping[str, str] | None = None


class AccessPolicy:
    """The rules of the server that listens on `host`, whose settings are `<server_name>_token` and `_names`.

    Raises `CurbcastError` if `token` or `names` is malformed, or if a network could read the data without a token.
    """

    def __init__(self, server_name: str, host: str, names: str | None, token: str | None) -> None:
        self._server_name = server_name
        self._allowed_hosts = _LOOPBACK_HOSTS | self._parse_host_list(names or "") | {host.lower()}
        self._token = token
        hint = (
            f"set CURBCAST_{server_name.upper()}_TOKEN to 16 or more ASCII characters without spaces "
            "(try: openssl rand -hex 16)"
        )
        if token is None:
            # A non-loopback name on a loopback listener implies a reverse proxy, which also exposes the data.
            if not all(map(_is_loopback, self._allowed_hosts)):
                raise CurbcastError(f"courier positions need a token beyond loopback: {hint}")
        elif not _TOKEN_PATTERN.fullmatch(token):
            raise CurbcastError(f"`{server_name}_token` is too weak or is not valid in a header: {hint}")

    def check_request(self, headers: Mapping[str, str], local_address: str, returns_data: bool) -> Refusal | None:
        """Return why a request with `headers`, received at the IP `local_address`, is refused, or None.

        Without `returns_data`, it is for a static page, which needs no token and may be linked from another site.
        """
        host = headers.get("host", "").lower()
        host_name = _parse_host_name(host)
        # Prevents DNS rebinding: a foreign name that resolves to this machine would count as the same origin.
        if host_name not in self._allowed_hosts and host_name != local_address:
            detail = f"the `Host` header is not an allowed name; add it to the setting `{self._server_name}_names`"
            return Refusal(HTTPStatus.FORBIDDEN, detail)
        origin = headers.get("origin")
        has_foreign_origin = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
        is_cross_origin_fetch = headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
        if has_foreign_origin or (returns_data and is_cross_origin_fetch):
            return Refusal(HTTPStatus.FORBIDDEN, "cross-origin requests are not allowed")
        if returns_data and self._token and not _has_bearer_token(headers, self._token):
            detail = "send the token as `Authorization: Bearer TOKEN`"
            return Refusal(HTTPStatus.UNAUTHORIZED, detail, {"www-authenticate": "Bearer"})
        return None

    def _parse_host_list(self, text: str) -> set[str]:
        names = set()
        for entry in filter(None, map(str.strip, text.lower().split(","))):
            name = _parse_host_name(entry)
            if name is None:
                raise CurbcastError(
                    f"`{self._server_name}_names` takes comma-separated host names such as ops.example.com, "
                    f"not {entry!r}"
                )
            names.add(name)
        return names


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _has_bearer_token(headers: Mapping[str, str], expected_token: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and token.isascii() and compare_digest(token, expected_token)


def _parse_host_name(host: str) -> str | None:
    """Return `host` without its port and IPv6 brackets, or None if it is malformed."""
    match = _HOST_PATTERN.fullmatch(host)
    if match is None:
        return None
    return match["name"] or match["ipv6"]
