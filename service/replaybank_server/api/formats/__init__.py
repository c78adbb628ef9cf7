"""Bodies as packed bytes, msgpack or JSON."""
