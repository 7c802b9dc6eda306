"""Access control: checks of `Host`, `Origin` and the bearer token, and the security headers of every response."""

import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from curbcast.schemas.access_policy import AccessPolicy
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings

_TILE_ORIGIN_PATTERN = re.compile(r"https?://[\w.-]+(:\d+)?/", re.ASCII)


class SecurityPolicy:
    """The access rules and response headers for `settings`.

    Raises `CurbcastError` if a setting is malformed, or would expose courier positions to a network without a token.
    """

    def __init__(self, settings: Settings) -> None:
        self._access_policy = AccessPolicy(
            "dashboard", settings.dashboard_host, settings.dashboard_names, settings.dashboard_token
        )
        self.response_headers = {
            "content-security-policy": _build_content_security_policy(settings.dashboard_tiles),
            "cross-origin-opener-policy": "same-origin",
            "cross-origin-resource-policy": "same-origin",
            # Tile servers require a referrer. This sends them only the origin.
            "referrer-policy": "strict-origin",
            "x-content-type-options": "nosniff",
        }

    def check_request(self, scope: Scope) -> JSONResponse | None:
        """Returns the error response for the request in `scope`, or None if the request is allowed."""
        local_address = (scope.get("server") or ("",))[0]
        refusal = self._access_policy.check_request(Headers(scope=scope), local_address, _is_api_request(scope))
        return JSONResponse({"detail": refusal.detail}, refusal.status, refusal.headers) if refusal else None


class SecurityMiddleware:
    """Passes to `app` only the requests that `policy` allows, and adds the policy's headers to every response."""

    def __init__(self, app: ASGIApp, policy: SecurityPolicy) -> None:
        self._app = app
        self._policy = policy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cache_control = "no-store" if _is_api_request(scope) else "no-cache"
                MutableHeaders(scope=message).update(self._policy.response_headers | {"cache-control": cache_control})
            await send(message)

        handler = self._policy.check_request(scope) or self._app
        await handler(scope, receive, send_with_headers)


def _is_api_request(scope: Scope) -> bool:
    path: str = scope["path"]
    return path.startswith("/api/")


def _build_content_security_policy(tile_url: str | None) -> str:
    tile_source = ""
    if tile_url:
        has_placeholders = all(placeholder in tile_url for placeholder in ("{z}", "{x}", "{y}"))
        if not (_TILE_ORIGIN_PATTERN.match(tile_url) and has_placeholders):
            # The message omits the value, which may contain an API key.
            raise CurbcastError("`dashboard_tiles` must be a URL such as https://tiles.example.com/{z}/{x}/{y}.png")
        url_parts = urlsplit(tile_url)
        tile_source = f" {url_parts.scheme}://{url_parts.netloc}"
    return (
        "default-src 'none'; script-src 'self'; worker-src 'self'; style-src 'self'; "
        f"img-src 'self' data: blob:{tile_source}; connect-src 'self'{tile_source}; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
