"""Connections to one server, and retries."""
