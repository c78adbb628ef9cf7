"""Figures that need no peer. Each module has `measure()`, which yields (what, figure, unit)."""
