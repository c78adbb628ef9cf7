"""The replaybank server. Run it with `replaybank serve`."""
