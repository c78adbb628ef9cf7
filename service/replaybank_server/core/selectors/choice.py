"""Which selector serves a request."""

from replaybank.protocol.messages import SampleOptions

from . import min_version
from .selector import Selector, Weights

# In turn, each gets the selector so far, the table's weights and the request's options. It returns that selector
# if the request does not concern it, or else its own, which draws by that selector's `masses_of`. It raises
# InvalidRequest for what it cannot serve. A new one goes last.
CHOICES = (min_version.choose,)


def choose_selector(weights: Weights, options: SampleOptions) -> Selector:
    selector: Selector = weights
    for choose in CHOICES:
        selector = choose(selector, weights, options)
    return selector
