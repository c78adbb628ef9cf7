"""Rows in memory, with their blocks and their streams."""
