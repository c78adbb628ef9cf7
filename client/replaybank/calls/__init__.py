"""Each call of the API once, without I/O: a generator that yields requests and is sent their replies.

A blocking and an asyncio driver run them. One server is the case of one shard.
"""
