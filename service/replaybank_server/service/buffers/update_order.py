"""A learner's priority updates travel on several connections, so one can arrive late, or twice."""

from collections import OrderedDict

import numpy as np

from replaybank.protocol.arrays import Array

_LEARNERS = 256
_REMEMBERED = 8
_LONGEST = 2**15


class UpdateOrder:
    """Remembers the ids of each learner's latest updates."""

    def __init__(self) -> None:
        self._latest: OrderedDict[int, dict[int, Array]] = OrderedDict()

    def current(self, learner: int, number: int, ids: Array) -> Array | slice:
        """Which of update `number`'s ids no later update has set. None of them if it is a repeat."""
        latest = self._latest.setdefault(learner, {})
        self._latest.move_to_end(learner)
        if len(self._latest) > _LEARNERS:
            self._latest.popitem(last=False)
        if number in latest:
            return slice(0)
        is_late = bool(latest) and max(latest) > number
        later = [known for other, known in latest.items() if other > number] if is_late else []
        latest[number] = ids[:_LONGEST].copy()
        if len(latest) > _REMEMBERED:
            del latest[min(latest)]
        return ~np.isin(ids, np.concatenate(later)) if later else slice(None)
