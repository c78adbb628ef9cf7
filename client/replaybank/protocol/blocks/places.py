"""Where blocks lie in a server's files."""

import numpy as np

# A place is a file's number, above the offset in that file.
OFFSET_BITS = 32
OFFSET_MASK = 2**OFFSET_BITS - 1
NOWHERE = -1

# A raw frame that the client is to read itself.
FRAME_IN_FILE = np.dtype([("digest", "<u8", 2), ("place", "<i8")])


def file_name(frame_bytes: int, number: int) -> str:
    return f"{frame_bytes}-{number:010}.blocks"
