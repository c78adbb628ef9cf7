"""What a learner asks for."""

from ..protocol.errors import InvalidRequest
from ..protocol.messages import SampleOptions
from .call import Call, checked_count, checked_timeout
from .rows import BufferCalls

_OPTIONS = SampleOptions.__annotations__.keys()


def sample_call(calls: BufferCalls, batch_size: int, timeout: float | None, options: SampleOptions) -> Call:
    """The server checks the options' values."""
    for unknown in options.keys() - _OPTIONS:
        raise TypeError(f"a sample has no option '{unknown}'; it has timeout, {', '.join(_OPTIONS)}")
    checked_count(options.get("n_step", 1), "n_step")
    message = {**options, "batch_size": checked_count(batch_size, "batch_size")}
    return Call("POST", f"{calls.path}/sample", message, checked_timeout(timeout))


def checked_prefetch(calls: BufferCalls, prefetch: int | None) -> int:
    if not calls.is_queue:
        if prefetch is not None:
            return checked_count(prefetch, "prefetch", least=0)
        return 2 if calls.summary["seed"] is None else 1  # Two requests could reach the generator in either order.
    if prefetch:
        raise InvalidRequest("a queue has no prefetch: it would take rows that the learner may never see")
    return 0
