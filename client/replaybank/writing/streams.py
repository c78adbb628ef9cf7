"""The streams of one writer: which of a step's rows are stored, and how each follows the one before."""

from typing import Any

import numpy as np

from ..protocol.arrays import Array
from ..protocol.errors import InvalidRequest
from ..protocol.rows.stream_keys import CUT, FLAG_BITS, RESET, random_key

_MODES = ("next_step", "same_step", "disabled")


def checked_autoreset(autoreset: Any) -> str:
    """One of our names, from itself or from Gymnasium's AutoresetMode."""
    text = str(getattr(autoreset, "name", autoreset)).lower()
    for mode in _MODES:
        if text in (mode, mode.replace("_", "")):
            return mode
    raise InvalidRequest(
        f"autoreset must be one of {', '.join(_MODES)}, not {autoreset!r}: pass env.metadata['autoreset_mode']"
    )


class VectorStreams:
    """One stream for each environment."""

    def __init__(self, count: int) -> None:
        self._keys = random_key() ^ (np.arange(count, dtype=np.int64) << FLAG_BITS)
        self._next_keys = self._keys.copy()
        self._filler = np.zeros(count, bool)
        self._doubtful: Array | None = None

    def keys(self, *, only_ended: bool) -> Array:
        return self._keys[self._next_keys != self._keys] if only_ended else self._keys

    def sure_to_drop(self, skip: Array | None) -> Array | None:
        """The rows of the next step that `select` drops whatever they hold."""
        if self._doubtful is not None:
            return skip
        return self._filler if skip is None else self._filler | skip

    def select(self, rows: Array, skip: Array | None, ends: Array | None) -> Array:
        """The packed rows to store, with their keys. `ends` is given where a filler row follows each episode."""
        rows.view(np.int64)[:, 1] = self._next_keys
        if self._doubtful is not None and ends is not None:
            self._filler, self._doubtful = self._doubtful & ~ends, None
        dropped = self._filler if skip is None else self._filler | skip
        if dropped.any():
            rows = rows[~dropped]
            self._next_keys = np.where(dropped, self._next_keys | (dropped & ~self._filler) * CUT, self._keys)
        else:
            self._next_keys = self._keys
        if ends is not None:
            self._filler = ends & ~self._filler
        return rows

    def cut(self, ends: Array | bool) -> None:
        """After a step that was not added, and may have ended the episodes in `ends`.

        The caller may repeat that step or go on. A row that is a filler in either case is dropped, unless it ends an
        episode, which fillers never do.
        """
        self._doubtful = self._filler | ends | (False if self._doubtful is None else self._doubtful)
        self._next_keys = self._next_keys | CUT

    def reset(self, envs: Array) -> None:
        self._next_keys = self._next_keys | envs * RESET
        self._filler = self._filler & ~envs
        self._doubtful = None if self._doubtful is None else self._doubtful & ~envs
