"""The files of the data directory, with no knowledge of buffers."""
