"""How a client shows that it sees a server's very files."""

import hashlib
import os
from pathlib import Path

PROOF_FILE = "proof"
PROOF_HEADER = "replaybank-proof"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def proof_of(directory: str | Path) -> str:
    """The same only for one file under one running system. A copy differs, and so does a network share's other end.

    It is a hash, so a server that names a directory learns nothing of what is there. Raises OSError.
    """
    descriptor = os.open(Path(directory, PROOF_FILE), os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    try:
        status, secret = os.fstat(descriptor), os.pread(descriptor, 64, 0)
    finally:
        os.close(descriptor)
    identity = f"{_BOOT_ID.read_text()} {status.st_dev} {status.st_ino} ".encode()
    return hashlib.sha256(identity + secret).hexdigest()[:32]
