"""Taking, listing, dropping and restoring snapshots."""

import secrets

import numpy as np

from ..protocol.limits import checked_name
from ..protocol.messages import Info, Labelled, Restore, TakeSnapshot
from .call import Call, Steps
from .generations import changing
from .rows import buffer_path

Label = str | int


class SnapshotCalls:
    def take(self, name: str, label: Label, replace: bool) -> Steps[Info]:
        message = TakeSnapshot(label=_text_of(label), replace=replace, nonce=secrets.token_hex(8))
        with changing(name):
            return (yield from self._take(name, message))

    def describe(self, name: str) -> Steps[dict[str, Info]]:
        return (yield Call("GET", f"{buffer_path(name)}/snapshots"))["snapshots"]

    def drop(self, name: str, label: Label) -> Steps[None]:
        yield Call(
            "POST", f"{buffer_path(name)}/drop_snapshot", Labelled(label=_text_of(label), nonce=secrets.token_hex(8))
        )

    def restore(self, name: str, label: Label, into: str | None) -> Steps[Info]:
        """Gives the restored buffer's info."""
        message = Restore(label=_text_of(label), into=into, nonce=secrets.token_hex(8))
        with changing(name if into is None else checked_name(into)):
            return (yield from self._restore(name, message))

    def _take(self, name: str, message: TakeSnapshot) -> Steps[Info]:
        return (yield Call("POST", f"{buffer_path(name)}/snapshot", message))

    def _restore(self, name: str, message: Restore) -> Steps[Info]:
        return (yield Call("POST", f"{buffer_path(name)}/restore", message))


def _text_of(label: Label) -> str:
    """A step's number will do."""
    return checked_name(str(label) if isinstance(label, int | np.integer) else label)
