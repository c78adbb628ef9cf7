"""PyTorch tensors from and to our arrays."""

import torch

from ..protocol.arrays import Array


def bits_of(tensor: torch.Tensor) -> Array:
    """A bfloat16 tensor as int16, because NumPy has no such type."""
    return tensor.detach().cpu().view(torch.int16).numpy()


def tensor_of(array: Array, *, bfloat16: bool) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if bfloat16 else tensor
