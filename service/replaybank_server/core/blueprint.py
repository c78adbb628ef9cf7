"""What settings and a schema together decide, worked out before any memory is taken."""

import math

from replaybank.protocol.errors import InvalidRequest
from replaybank.protocol.schema.flags import Flags
from replaybank.protocol.schema.roles import Roles
from replaybank.protocol.schema.schema import Schema
from replaybank.protocol.schema.usual_names import is_inside_subtree

from .selectors.versions import VersionGate
from .selectors.weighted import Priorities
from .settings import Settings
from .storage.breaks import observation_pairs
from .storage.streams import Streams


class Blueprint:
    """Refuses settings that the schema cannot serve. `reward` and `version` name the fields that can."""

    def __init__(self, settings: Settings, schema: Schema) -> None:
        self.settings = settings
        self.schema = schema
        self.roles = Roles(settings.roles, schema)
        self.roles.check()
        self.first_only = self._first_only()
        self.flags = Flags(self.roles)
        self.observation_pairs = observation_pairs(self.roles)
        self.episode_ids = [name for name in self.roles.fields("episode") if self._can_name_an_episode(name)]
        sequences = settings.sequences
        self.runs_across_episodes = sequences is not None and sequences.episodes == "across"
        heeds_ends = sequences is not None and (not self.runs_across_episodes or sequences.stride > 1)
        shows_starts = bool(self.flags.starts or self.episode_ids) and not self.runs_across_episodes
        if heeds_ends and not shows_starts:
            self.flags.require_ends("a sequence buffer that heeds episode ends")
        reward, version = (schema.columns.get(self.roles.name(role)) for role in ("reward", "version"))
        self.reward = reward.name if reward and not reward.pooled else None
        usable = version and not version.pooled and version.dtype.kind in "iu" and math.prod(version.shape) == 1
        self.version = version.name if version and usable else None
        queue = settings.kind == "queue"
        gated = bool(self.version) and not queue
        # A sum tree serves priorities, and any buffer in which not every row is drawable.
        self.weighted = settings.kind == "prioritized" or settings.sequences is not None or gated
        self.row_bytes = schema.width + Streams.BYTES_PER_SLOT
        self.row_bytes += self.weighted * Priorities.BYTES_PER_SLOT + gated * VersionGate.BYTES_PER_SLOT
        # A queue that is one row short of its capacity takes a whole append.
        self.slots = settings.capacity * 2 - 1 if queue else settings.capacity
        if settings.max_bytes and not queue:
            self.slots = min(self.slots, settings.max_bytes // self.row_bytes)
        if self.slots < (least := settings.sequences.length if settings.sequences else 1):
            raise InvalidRequest(f"max_bytes={settings.max_bytes} cannot hold {least} rows of {self.row_bytes} bytes")

    def _first_only(self) -> tuple[str, ...]:
        names = self.settings.sequences.first_only if self.settings.sequences else ()
        for name in names:
            if not self.schema.under(name):
                raise InvalidRequest(f"first_only names '{name}', which is not among {', '.join(self.schema.fields)}")
        return tuple(field for name in names for field in self.schema.under(name))

    def _can_name_an_episode(self, name: str) -> bool:
        """Not the statistics that Gymnasium puts under `episode`, say."""
        field = self.schema.fields[name]
        return not is_inside_subtree(name) and (field.dtype.kind in "iu" or "episode" in self.roles.given)
