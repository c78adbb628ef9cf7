"""What a learner gets."""

from .batch import Batch

__all__ = ["Batch"]
