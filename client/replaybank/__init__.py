"""The replaybank client: actors append experience, learners sample it and send priorities back."""

from .batch import Batch
from .buffer import Buffer
from .calls.rows import Updated
from .client import Client, connect, connect_async
from .local import LocalClient, local
from .protocol.errors import (
    Conflict,
    Damaged,
    InvalidRequest,
    NotFound,
    OutOfSpace,
    ReplayError,
    ServerFault,
    Timeout,
    Unauthorized,
    Unavailable,
)
from .protocol.schema.field import Field
from .reading.batches import Batches
from .sequences import Sequences
from .writing.writer import VectorWriter, Writer

__version__ = "0.1.0"

__all__ = [
    "Batch",
    "Batches",
    "Buffer",
    "Client",
    "Conflict",
    "Damaged",
    "Field",
    "InvalidRequest",
    "LocalClient",
    "NotFound",
    "OutOfSpace",
    "ReplayError",
    "Sequences",
    "ServerFault",
    "Timeout",
    "Unauthorized",
    "Unavailable",
    "Updated",
    "VectorWriter",
    "Writer",
    "connect",
    "connect_async",
    "local",
]
