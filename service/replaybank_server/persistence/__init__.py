"""Buffers on the disk: their journals, snapshots and recovery. docs/storage-format.md has the format."""
