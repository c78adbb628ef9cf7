"""The numbers by which a server recognises a repeated request."""

import secrets
from collections import deque

from ..process.forks import restart_in_children


class Sender:
    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.id, self.sequence = secrets.randbits(62) + 1, 0


class Senders:
    """Those with nothing in flight. They serve a whole process, so that new handles do not fill the server's table."""

    def __init__(self) -> None:
        self.idle: deque[Sender] = deque()
        restart_in_children(self)

    def take(self) -> Sender:
        try:
            return self.idle.pop()
        except IndexError:
            return Sender()

    def _start_afresh(self) -> None:
        self.idle.clear()
