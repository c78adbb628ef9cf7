"""Where release 0.1.0 had `Field`. The pickles that its `save_replay_buffer` wrote name this module."""

from .schema.field import Field

__all__ = ["Field"]
