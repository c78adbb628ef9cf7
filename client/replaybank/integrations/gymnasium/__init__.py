"""Recording Gymnasium environments."""

from .record import Record, schema_of

__all__ = ["Record", "schema_of"]
