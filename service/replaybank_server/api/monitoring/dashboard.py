"""The dashboard's files, and the routes that only it uses. Looking changes nothing in a buffer."""

import time
from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

from replaybank.protocol.errors import NotFound

from ...core.readers.fields import Reply
from ...core.stats.histograms import age_histogram, priority_histogram
from .. import messages
from ..routes import Context, Route

_ROW_BYTES = 2**22  # Encoding more would keep the learners waiting.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    # Nothing comes from elsewhere, and Trusted Types make the browser refuse to turn any string into markup.
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


class RowNear(messages.Message):
    id: messages.Int64


async def dashboard_overview(context: Context, request: messages.Message) -> Reply:
    """Far less than the list of buffers gives, so that it stays cheap with hundreds of them."""
    catalog = context.catalog
    buffers = [
        {"name": name, "size": service.buffer.size, "capacity": service.buffer.settings.capacity}
        for name, service in sorted(catalog.services.items())
    ]
    memory = {"reserved": catalog.budget.used, "limit": catalog.budget.limit}
    return {"buffers": buffers, "unreadable": catalog.unreadable, "memory": memory}


async def dashboard_buffer(context: Context, request: messages.Message) -> Reply:
    service = context.service
    buffer, history = service.buffer, service.history
    return service.describe() | {
        "stored_rows": buffer.end - buffer.head,
        "traffic": history.traffic(),
        "episodes": history.returns.episodes,
        "returns": history.returns.describe(time.monotonic()),
        "priorities": priority_histogram(buffer.store),
        "ages": age_histogram(history.ages(), buffer.size),
    }


async def dashboard_row(context: Context, request: RowNear) -> Reply:
    """The stored row nearest to an id, since rows leave while someone looks, and its neighbours in its stream."""
    buffer = context.service.buffer
    store = buffer.store
    if store is None or not store.size:
        raise NotFound(f"buffer '{buffer.name}' holds no rows")
    first = store.base + store.head
    position = min(max(request.id - first, 0), store.size - 1)
    link = store.streams.links[(store.head + position) % store.slots]
    back, ahead = int(link["previous"]), int(link["next"])
    return buffer.at(slice(position, position + 1), min(context.reply_limit(), _ROW_BYTES), details=True) | {
        "previous": first + position - back if 0 < back <= position else None,
        "next": first + position + ahead if ahead else None,
    }


DASHBOARD_ROUTES = [
    Route("GET", "/dashboard/buffers", messages.Message, dashboard_overview, False),
    Route("GET", "/dashboard/buffers/{name}", messages.Message, dashboard_buffer, False),
    Route("GET", "/dashboard/buffers/{name}/row", RowNear, dashboard_row, False),
]


def add_dashboard_files(api: FastAPI) -> None:
    folder = files(__package__) / "static"
    # Read once, so that no request ever names a path.
    contents = {file.name: file.read_bytes() for file in folder.iterdir() if PurePath(file.name).suffix in _MEDIA_TYPES}

    @api.get("/static/{name}", include_in_schema=False)
    async def static(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], media_type=_MEDIA_TYPES[PurePath(name).suffix], headers=_HEADERS)

    @api.get("/", include_in_schema=False)
    async def page() -> Response:
        return await static("index.html")
