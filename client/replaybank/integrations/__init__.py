"""Adapters. Each imports its framework; the rest of the client imports none."""
