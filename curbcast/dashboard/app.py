"""Builds the ASGI application from the static page, the API and the security middleware."""

from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import ASGIApp

from curbcast.client.state import StateReader
from curbcast.dashboard.api import DashboardApi
from curbcast.dashboard.security import SecurityMiddleware, SecurityPolicy
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings

_STATIC_DIRECTORY = Path(__file__).with_name("static")


def create_app(settings: Settings) -> ASGIApp:
    """Returns the application, without connecting to Redis. Raises `CurbcastError` if `settings` are unsafe."""
    policy = SecurityPolicy(settings)
    api = DashboardApi(StateReader(settings))
    app = FastAPI(
        title="curbcast",
        summary="A city's live state, read-only.",
        version=version("curbcast"),
        # FastAPI's documentation pages load their scripts from third-party sites.
        docs_url=None,
        redoc_url=None,
        exception_handlers={CurbcastError: _handle_store_error, RequestValidationError: _handle_validation_error},
    )
    app.include_router(api.router)
    app.add_route("/", lambda _: FileResponse(_STATIC_DIRECTORY / "index.html"), include_in_schema=False)
    app.add_route("/healthz", lambda _: PlainTextResponse("ok\n"), include_in_schema=False)
    app.mount("/static", StaticFiles(directory=_STATIC_DIRECTORY))
    # FastAPI caches this dictionary, so it serves the changes made here.
    openapi_document = app.openapi()
    openapi_document["components"] = {
        "schemas": api.schemas,
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    openapi_document["security"] = [{"token": []}] if settings.dashboard_token else []
    return SecurityMiddleware(app, policy)


async def _handle_store_error(_: Request, error: CurbcastError) -> Response:
    return JSONResponse({"detail": str(error)}, HTTPStatus.SERVICE_UNAVAILABLE)


async def _handle_validation_error(_: Request, error: RequestValidationError) -> Response:
    messages = [f"`{violation['loc'][-1]}`: {violation['msg']}" for violation in error.errors()]
    return JSONResponse({"detail": "; ".join(messages)}, HTTPStatus.UNPROCESSABLE_CONTENT)
