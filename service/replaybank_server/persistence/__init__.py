"""The data directory: logs, snapshots, checkpoints and recovery. docs/storage-format.md has the format."""
