"""Calls that come from a signal handler, an exit handler or a finalizer, and not from the program's own course."""

import inspect
import signal
import threading
from types import FrameType


def is_held_by_this_thread(lock: threading.RLock) -> bool:
    return lock._is_owned()  # type: ignore[attr-defined]  # What threading.Condition asks too.


def in_signal_or_exit_handler() -> bool:
    if not threading.main_thread().is_alive() and threading.current_thread() is threading.main_thread():
        return True
    handlers = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        if frame.f_code in handlers or _was_given_its_caller(frame):
            return True
        frame = frame.f_back
    return False


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler is called with the frame that it interrupts. That shows one which is no plain function, or is unset."""
    names, rest, _, values = inspect.getargvalues(frame)
    arguments = [values.get(name) for name in names]
    if rest and isinstance(values.get(rest), tuple):
        arguments += values[rest]
    return any(argument is frame.f_back for argument in arguments)
