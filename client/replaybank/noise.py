"""Exploration noise for actors. Call an instance for the next value, and add it to the action."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from .calls.call import checked_count
from .protocol.arrays import Array, as_array
from .protocol.errors import InvalidRequest


class Noise(ABC):
    """Values are float32, of the action's `shape`, behind a leading axis if `num_envs` is given."""

    def __init__(self, shape: int | tuple[int, ...], num_envs: int | None, seed: Any) -> None:
        self._envs = () if num_envs is None else (checked_count(num_envs, "num_envs"),)
        sizes = shape if isinstance(shape, tuple | list) else (shape,)
        self.shape = (*self._envs, *(checked_count(size, "a size in shape") for size in sizes))
        self._rng = np.random.default_rng(seed)

    def __call__(self) -> Array:
        return np.array(self._draw(), np.float32)

    def reset(self, envs: Any = True) -> None:
        """Starts a new episode in all environments, or in those of the boolean mask `envs`."""
        mask = as_array(envs, "envs")
        if mask.dtype != bool or mask.shape not in ((), self._envs):
            raise InvalidRequest(f"envs must be booleans of shape {self._envs}, not {mask.dtype} of shape {mask.shape}")
        self._restart(mask)

    @abstractmethod
    def _draw(self) -> Array: ...

    def _restart(self, envs: Array) -> None:  # Only noise with a memory has anything to do.
        pass

    def _parameter(self, value: Any, name: str, least: float = -math.inf) -> Array:
        array = as_array(value, name).astype(np.float64)
        if not np.all(np.isfinite(array) & (array >= least)):
            raise InvalidRequest(f"{name} must be finite{' and at least 0' if least == 0 else ''}, not {value}")
        try:
            return np.broadcast_to(array, self.shape)
        except ValueError:
            raise InvalidRequest(f"{name} has shape {array.shape}, which does not broadcast to {self.shape}") from None


class Gaussian(Noise):
    """Independent draws with mean `mu` and standard deviation `sigma`."""

    def __init__(
        self, shape: int | tuple[int, ...], *, sigma: Any, mu: Any = 0.0, num_envs: int | None = None, seed: Any = None
    ) -> None:
        super().__init__(shape, num_envs, seed)
        self._mu, self._sigma = self._parameter(mu, "mu"), self._parameter(sigma, "sigma", least=0)

    def _draw(self) -> Array:
        return self._mu + self._sigma * self._rng.standard_normal(self.shape)


class OrnsteinUhlenbeck(Noise):
    """`x += theta * (mu - x) * dt + sigma * sqrt(dt) * N(0, 1)`, from `x0` (by default `mu`).

    With `a = 1 - theta * dt` it settles at mean `mu`, variance `sigma**2 * dt / (1 - a**2)` and
    autocorrelation `a**lag`.
    """

    def __init__(
        self,
        shape: int | tuple[int, ...],
        *,
        sigma: Any,
        mu: Any = 0.0,
        theta: Any = 0.15,
        dt: float = 0.01,
        x0: Any = None,
        num_envs: int | None = None,
        seed: Any = None,
    ) -> None:
        super().__init__(shape, num_envs, seed)
        step = self._parameter(dt, "dt", least=0)
        self._pull = self._parameter(theta, "theta", least=0) * step
        if step.min() == 0 or self._pull.max() >= 2:
            raise InvalidRequest(f"dt must be above 0 and theta * dt below 2, but theta is {theta} and dt is {dt}")
        self._spread = self._parameter(sigma, "sigma", least=0) * np.sqrt(step)
        self._mu = self._parameter(mu, "mu")
        self._x0 = self._mu if x0 is None else self._parameter(x0, "x0")
        self._x = self._x0.copy()

    def _draw(self) -> Array:
        self._x += self._pull * (self._mu - self._x) + self._spread * self._rng.standard_normal(self.shape)
        return self._x

    def _restart(self, envs: Array) -> None:
        self._x[envs] = self._x0[envs]


class UniformBall(Noise):
    """Uniform within `radius` of zero. In d dimensions each has variance `radius**2 / (d + 2)`."""

    def __init__(
        self, shape: int | tuple[int, ...], *, radius: Any, num_envs: int | None = None, seed: Any = None
    ) -> None:
        super().__init__(shape, num_envs, seed)
        self._radius = self._parameter(radius, "radius", least=0)

    def _draw(self) -> Array:
        dimensions = math.prod(self.shape[len(self._envs) :])
        directions = self._rng.standard_normal((*self._envs, dimensions))
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        # The volume within r grows as r**d.
        distances = self._rng.random((*self._envs, 1)) ** (1 / dimensions)
        return self._radius * (distances * directions).reshape(self.shape)
