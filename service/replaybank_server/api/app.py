"""The ASGI application: the guard, a short way for the data routes, and FastAPI for the rest."""

import inspect
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from replaybank import __version__
from replaybank.protocol.errors import InvalidRequest, NotFound, ReplayError

from ..service.catalog import Catalog
from . import routes  # noqa: F401  Importing them registers them.
from .http.access import Guard
from .http.handler import Answer, RequestHandler, refusal
from .http.route import BUFFER, ROUTES, Route
from .monitoring.dashboard import add_dashboard_files
from .monitoring.metrics import add_metrics
from .openapi import describe_route

_BUFFERS = BUFFER.removesuffix("{name}")


class App:
    """FastAPI's middleware and dependency solver cost more than a sample does, so buffer calls go round them."""

    def __init__(
        self, catalog: Catalog, token: str, *, owner: int | None = None, token_is_generated: bool = False
    ) -> None:
        self._handler = RequestHandler(catalog)
        self._guard = Guard(token, owner, token_is_generated)
        self._fastapi = _fastapi(self._handler, catalog)
        add_metrics(self._fastapi, catalog, self._handler.timings)
        self._direct = {
            route.path.removeprefix(f"{BUFFER}/"): route for route in ROUTES if route.path.startswith(f"{BUFFER}/")
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope["path"], dict(scope["headers"])
        try:
            if path != "/healthz":
                self._guard.admit(headers, scope.get("state", {}).get("account"))
        except ReplayError as error:
            return await self._handler.send(refusal(error, headers), scope, send)
        name, _, verb = path[len(_BUFFERS) :].partition("/")
        route = self._direct.get(verb)
        if route and route.method == scope["method"] and path.startswith(_BUFFERS):
            answer = await self._handler.answer(route, name, scope, headers, receive)
            return await self._handler.send(answer, scope, send)
        await self._fastapi(scope, receive, send)


class _Response(Response):
    def __init__(self, handler: RequestHandler, answer: Answer) -> None:
        self.background, self._handler, self._answer = None, handler, answer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._handler.send(self._answer, scope, send)


def _fastapi(handler: RequestHandler, catalog: Catalog) -> FastAPI:
    api = FastAPI(title="replaybank", version=__version__, redoc_url=None, redirect_slashes=False)

    @api.get("/healthz")
    async def health(response: Response) -> dict[str, str]:
        """Answers once the server is ready, and with 503 while the disk fails. Needs no token."""
        if catalog.disk_faults():
            response.status_code = 503
            return {"status": "the disk does not take what is written; the server's log says more"}
        return {"status": "ok"}

    @api.exception_handler(HTTPException)
    async def no_such_route(request: Request, error: HTTPException) -> Response:
        kind = NotFound if error.status_code == 404 else InvalidRequest
        message = f"{error.detail}: {request.method} {request.scope['path']}; /docs lists the routes"
        status, media_type, parts, _ = refusal(kind(message, error.status_code), dict(request.scope["headers"]))
        return Response(b"".join(parts), status, error.headers, media_type.decode("latin-1"))

    for route in ROUTES:
        api.add_api_route(
            route.path,
            _endpoint(route, handler),
            methods=[route.method],
            name=route.handler.__name__,
            description=inspect.getdoc(route.handler),
            openapi_extra=describe_route(route),
            include_in_schema=bool(route.handler.__doc__),
        )
    add_dashboard_files(api)
    return api


def _endpoint(route: Route, handler: RequestHandler) -> Any:
    async def endpoint(request: Request) -> Response:
        name = request.path_params.get("name", "")
        answer = await handler.answer(route, name, request.scope, dict(request.scope["headers"]), request.receive)
        return _Response(handler, answer)

    return endpoint
