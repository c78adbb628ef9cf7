"""Which reader serves a request."""

from replaybank.protocol.messages import SampleOptions

from ..storage.store import Store
from . import n_step, windows
from .reader import Reader

# Each gets the store, the request's options and the reply's limit. The first that gives a reader is taken.
CHOICES = (windows.choose, n_step.choose)


def choose_reader(store: Store, options: SampleOptions, limit: int) -> Reader:
    for choose in CHOICES:
        if reader := choose(store, options, limit):
            return reader
    return Reader(store, limit)
