"""Each environment is an independent draw, so the tolerances are five standard errors over ENVS."""

import numpy as np
import pytest

import replaybank as rb
from replaybank.noise import Gaussian, OrnsteinUhlenbeck, UniformBall

ENVS = 40_000
KINDS = [(Gaussian, {"sigma": 1}), (OrnsteinUhlenbeck, {"sigma": 1}), (UniformBall, {"radius": 1})]


def assert_mean(values, expected):
    values = values.astype(np.float64)
    assert np.all(abs(values.mean(0) - expected) <= 5 * values.std(0) / ENVS**0.5)


def assert_moments(noise, mean, variance, correlation):
    first = noise() - mean
    assert_mean(first, 0)
    assert_mean(first**2, variance)
    assert_mean(first[:, 0] * first[:, 1], 0)
    for lag in range(1, 5):
        assert_mean(first * (noise() - mean), variance * correlation**lag)


def test_gaussian_moments():
    mu, sigma = np.array([1, -2]), np.array([0.1, 3])
    assert_moments(Gaussian(2, mu=mu, sigma=sigma, num_envs=ENVS, seed=0), mu, sigma**2, 0)


def test_ornstein_uhlenbeck_moments_on_the_way_and_at_rest():
    mu, sigma, theta, dt, x0 = 1, np.array([0.3, 2]), 0.8, 0.25, -3
    noise = OrnsteinUhlenbeck(2, mu=mu, sigma=sigma, theta=theta, dt=dt, x0=x0, num_envs=ENVS, seed=0)
    a = 1 - theta * dt
    variance = sigma**2 * dt / (1 - a**2)
    for step in range(1, 60):
        deviations = noise() - (mu + (x0 - mu) * a**step)
        assert_mean(deviations, 0)
        assert_mean(deviations**2, variance * (1 - a ** (2 * step)))
    assert_moments(noise, mu, variance, a)


@pytest.mark.parametrize("shape", [(2,), (7,), (2, 3)])
def test_the_ball_is_filled_evenly(shape):
    noise, dimensions = UniformBall(shape, radius=2, num_envs=ENVS, seed=0), np.prod(shape)
    assert_moments(noise, 0, 4 / (dimensions + 2), 0)
    distances = np.linalg.norm(noise().reshape(ENVS, -1), axis=1)
    assert distances.max() <= 2 + 1e-6
    assert_mean(distances < 1.6, 0.8**dimensions)


def test_reset_restarts_only_the_environments_in_the_mask():
    noise = OrnsteinUhlenbeck(1, sigma=0, theta=0.5, dt=1, x0=8, num_envs=2)
    first = noise()
    noise.reset([False, True])
    assert noise().tolist() == [[2], [4]] and first.tolist() == [[4], [4]]
    noise.reset()
    assert noise().tolist() == [[4], [4]]
    with pytest.raises(rb.InvalidRequest, match="booleans"):
        noise.reset([0, 1])


@pytest.mark.parametrize(("kind", "options"), KINDS)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_seed_repeats_the_values(kind, options, shape):
    noises = [kind(shape, seed=seed, **options) for seed in (1, 1, 2)]
    noises[0].reset()
    first, same, other = (noise() for noise in noises)
    assert first.shape == shape and first.dtype == np.float32
    assert np.all(first == same) and np.all(first != other)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sigma": -1}, "sigma must be finite and at least 0"),
        ({"mu": np.nan}, "mu must be finite"),
        ({"x0": [1, 2]}, r"x0 has shape \(2,\)"),
        ({"dt": 0}, "dt must be above 0"),
        ({"theta": 200}, "below 2"),
        ({"num_envs": 0}, "num_envs"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(rb.InvalidRequest, match=cause):
        OrnsteinUhlenbeck(3, **{"sigma": 1} | options)
