"""Each row with the steps that follow it in its stream."""

import numpy as np

from replaybank.protocol.arrays import Array
from replaybank.protocol.messages import Rows, SampleOptions
from replaybank.protocol.rows.columns import Layout
from replaybank.protocol.rows.write_back import PADDING
from replaybank.protocol.schema.flags import any_set

from ..storage.links import ENDS_EPISODE
from ..storage.store import Store
from .reader import Reader


def choose(store: Store, options: SampleOptions, limit: int) -> Reader | None:
    sequences = store.blueprint.sequences
    return Windows(store, limit, sequences.length) if sequences else None


class Windows(Reader):
    def __init__(self, store: Store, limit: int, length: int) -> None:
        super().__init__(store, limit)
        blueprint, self.steps = store.blueprint, length
        if not blueprint.runs_across_episodes:
            blueprint.flags.require_clear("a window", but_for="continues")
        self._timed = tuple(name for name in store.schema.fields if name not in blueprint.first_only)

    def read(self, slots: Array) -> Rows:
        store, blueprint = self.store, self.store.blueprint
        paths = store.streams.follow(slots, self.steps, 0 if blueprint.runs_across_episodes else ENDS_EPISODE)
        layout = Layout(store.schema, len(slots), self.steps, blueprint.first_only)
        rows = self.gather(layout, slots, self._timed, paths.reshape(-1))
        rows["length"], rows["first_only"] = self.steps, blueprint.first_only
        rows["per_row"]["step_ids"] = np.where(paths >= 0, store.ids_of(paths), PADDING)
        if blueprint.flags.agents > 1 and blueprint.flags.ends and not blueprint.runs_across_episodes:
            rows["per_row"]["agents_valid"] = self._agents_valid(paths)
        return rows

    def _agents_valid(self, paths: Array) -> Array:
        """For each window, step and agent: whether it is a real step, up to the one that ends that agent's episode."""
        store, flags = self.store, self.store.blueprint.flags
        ended = any_set(flags.ends, lambda name: store.column(name, paths.reshape(-1))).reshape(*paths.shape, -1)
        valid = np.repeat(paths[..., None] >= 0, flags.agents, axis=2)
        valid[:, 1:] &= ~np.logical_or.accumulate(ended[:, :-1], axis=1)
        return valid
