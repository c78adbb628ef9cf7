"""The dashboard's files, and the routes that only it uses. Looking changes nothing in a buffer."""

import time
from importlib.resources import files
from pathlib import PurePath

import numpy as np
from fastapi import FastAPI, Response
from starlette.exceptions import HTTPException

from replaybank.protocol.messages import Int64, Message

from ...core.stats.histograms import age_histogram
from ..http.route import Context, Reply, route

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


class RowNear(Message):
    id: Int64


@route("GET", "/dashboard/buffers")
async def dashboard_overview(context: Context, message: Message) -> Reply:
    # Far less than the list of buffers gives, so that it stays cheap with hundreds of them.
    catalog = context.catalog
    buffers = [
        {"name": name, "size": service.buffer.size, "capacity": service.buffer.settings.capacity}
        for name, service in sorted(catalog.services.items())
    ]
    memory = {"reserved": catalog.budget.used, "limit": catalog.budget.limit}
    return {"buffers": buffers, "unreadable": catalog.unreadable, "memory": memory}


@route("GET", "/dashboard/buffers/{name}")
async def dashboard_buffer(context: Context, message: Message) -> Reply:
    service = context.catalog.find(context.name)
    history = service.history
    return service.describe() | {
        "stored_rows": service.buffer.size,
        "traffic": history.traffic(),
        "episodes": history.returns.episodes,
        "returns": history.returns.describe(time.monotonic()),
        "priorities": service.priority_histogram(),
        "ages": age_histogram(history.ages(), service.buffer.size),
    }


@route("GET", "/dashboard/buffers/{name}/row")
async def dashboard_row(context: Context, message: RowNear) -> Reply:
    # The row nearest to an id, since rows leave while someone looks, and its neighbours in its stream.
    service = context.catalog.find(context.name)
    row_id, before, after = service.buffer.nearest_row(message["id"])
    rows = await service.read(service.buffer.numbers_of(np.array([row_id])), _ROW_BYTES, context)
    return {**context.codec.spell_rows(rows), "previous": before, "next": after}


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
