"""Buffers in memory: no I/O, no asyncio and no locks, because one event loop owns them all."""
