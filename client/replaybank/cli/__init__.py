"""The `replaybank` command."""
