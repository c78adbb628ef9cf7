"""What a power cut could leave of a directory. Put `Platter.fsync` in the place of `os.fsync`."""

import os
import stat

SECTOR = 512


class Platter:
    """Knows each file's bytes and each folder's entries as of their last sync, by inode."""

    def __init__(self, root):
        self._root = root
        self._synced = {}
        self._held = {}  # Open descriptors, so that no inode is used twice, and a removed one can still be read.
        self.before_sync = lambda: None

    def fsync(self, descriptor):
        self.before_sync()
        inode = self._hold(f"/proc/self/fd/{descriptor}")
        self._synced[inode] = self._current(inode)

    def sync_everything(self):
        for path in (self._root, *self._root.rglob("*")):
            inode = self._hold(path)
            self._synced[inode] = self._current(inode)

    def leave(self, target, rng, luck):
        """Whatever was not synced is there with probability `luck`, sector by sector and folder by folder."""
        self._leave(self._hold(self._root), target, rng, luck)

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _hold(self, path, folder=None):
        inode = os.stat(path, dir_fd=folder).st_ino
        if inode not in self._held:
            self._held[inode] = os.open(path, os.O_RDONLY, dir_fd=folder)
        return inode

    def _current(self, inode):
        descriptor = self._held[inode]
        if stat.S_ISDIR((status := os.fstat(descriptor)).st_mode):
            return {name: self._hold(name, descriptor) for name in os.listdir(descriptor)}
        return os.pread(descriptor, status.st_size, 0)

    def _leave(self, inode, target, rng, luck):
        current = self._current(inode)
        synced = self._synced.get(inode, type(current)())
        if isinstance(current, dict):
            target.mkdir()
            for name, child in (current if rng.random() < luck else synced).items():
                self._leave(child, target / name, rng, luck)
            return
        size = len(current) if rng.random() < luck else len(synced)
        data = bytearray(synced[:size].ljust(size, b"\0"))
        for start in range(0, min(size, len(current)), SECTOR):
            if rng.random() < luck:
                piece = current[start : min(start + SECTOR, size)]
                data[start : start + len(piece)] = piece
        target.write_bytes(data)
