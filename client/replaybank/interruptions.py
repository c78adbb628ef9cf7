"""Calls that come from a signal handler or a finalizer, in the middle of whatever their thread was doing."""

import inspect
import threading
from types import FrameType


def is_held_by_this_thread(lock: threading.RLock) -> bool:
    return lock._is_owned()  # type: ignore[attr-defined]  # What threading.Condition asks too.


def in_signal_handler() -> bool:
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        if _was_given_its_caller(frame):
            return True
        frame = frame.f_back
    return False


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler is called with the frame that it interrupts."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(argument is frame.f_back for argument in arguments)
