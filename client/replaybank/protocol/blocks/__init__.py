"""Frames and values of variable length, which rows refer to by number."""
