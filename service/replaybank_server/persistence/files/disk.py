"""What all logs in one data directory share."""

import errno
import os
import secrets
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO

from replaybank.protocol.blocks.proof import PROOF_FILE, proof_of
from replaybank.protocol.errors import OutOfSpace

_RESERVE_BYTES = 2**26
_RESERVE_SHARE = 64  # Of a small disk.
_FULL = (errno.ENOSPC, errno.EDQUOT)
_WAYS_OUT = (
    "To make room, resume a buffer with a lower max_bytes, clear or delete one, drop a snapshot, or take a queue's rows"
)


class Disk:
    """Sets some room aside, because making room takes writing too. While that `is_full`, nothing else is written.

    Temporary storage is thrown away with the server. `proof` is what a client that sees the directory works out.
    """

    def __init__(self, path: Path, *, is_temporary: bool = False) -> None:
        self.path = path
        self.is_temporary = is_temporary
        self.is_full = False
        self.proof: bytes | None = None
        self._reserve: IO[bytes] | None = None  # A file without a name.
        self._reserve_bytes = min(_RESERVE_BYTES, shutil.disk_usage(path).total // _RESERVE_SHARE)
        with suppress(OSError):  # Every learner then goes over the socket.
            (path / PROOF_FILE).unlink(missing_ok=True)
            (path / PROOF_FILE).touch(0o600)
            (path / PROOF_FILE).write_bytes(secrets.token_bytes(32))
            self.proof = proof_of(path).encode()
        if not is_temporary:
            self._set_room_aside()

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free

    @property
    def room_with_reserve(self) -> int:
        return self.free_bytes + (self._reserve_bytes if self._reserve else 0)

    def require_room(self) -> None:
        if self.is_full and self.free_bytes >= self._reserve_bytes * 5 // 4:
            self._set_room_aside()
        if self.is_full:
            raise self.refusal(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)))

    def use_reserve(self) -> None:
        if self._reserve:
            self.close()
            self.is_full = True

    def refusal(self, error: OSError) -> OutOfSpace:
        story = f"cannot write to {self.path}: {error.strerror}; nothing was changed"
        return OutOfSpace(f"{story}. {_WAYS_OUT}" if is_lack_of_room(error) else story)

    def close(self) -> None:
        if self._reserve:
            self._reserve.close()
            self._reserve = None

    def _set_room_aside(self) -> None:
        self.is_full = False
        if not hasattr(os, "posix_fallocate"):  # macOS.
            return
        try:
            self._reserve = tempfile.TemporaryFile(dir=self.path)  # noqa: SIM115
            os.posix_fallocate(self._reserve.fileno(), 0, self._reserve_bytes)
        except OSError as error:
            self.close()
            self.is_full = is_lack_of_room(error)


def is_lack_of_room(error: OSError) -> bool:
    return error.errno in _FULL
