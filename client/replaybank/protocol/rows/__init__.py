"""Rows as they travel: packed on the way in, in columns on the way out."""
