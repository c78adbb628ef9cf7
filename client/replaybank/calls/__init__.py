"""Each call to one server, once and without I/O: a generator that yields requests and is sent their replies.

A blocking and an asyncio driver run them, and `sharding` runs several at once.
"""
