"""Learns the 10th, 50th and 90th percentile of a noisy wave's next value, and then follows a wave step by step.

python examples/custom_loss.py [updates]
"""

import sys

import numpy as np

import mamba_rt

LEVELS = np.array([0.1, 0.5, 0.9])
random = np.random.default_rng(0)


def waves(count: int, length: int) -> np.ndarray:
    speed, phase = random.uniform(0.2, 0.6, (count, 1, 1)), random.uniform(0, 2 * np.pi, (count, 1, 1))
    return np.sin(speed * np.arange(length)[:, None] + phase) + random.normal(0, 0.1, (count, length, 1))


def pinball(guesses: np.ndarray, truth: np.ndarray) -> tuple[float, np.ndarray]:
    """The loss that percentiles minimise, and its gradient."""
    slopes = ((guesses > truth) - LEVELS) / guesses.size
    return (slopes * (guesses - truth)).sum(), slopes


net = mamba_rt.Backbone({"d_model": 32, "n_layer": 2, "mamba2": {"d_state": 16, "headdim": 16}}, inputs=1, outputs=3)
updates = int(sys.argv[1]) if sys.argv[1:] else 300
for update in range(updates):
    batch = waves(8, 65)
    guesses, _, backward = net.vjp(batch[:, :-1])
    loss, gradient = pinball(guesses, batch[:, 1:])
    backward(gradient)
    net.update(lr=0.01 * (1 - update / updates))
    if update % 50 == 0 or update == updates - 1:
        print(f"update {update}: loss {loss:.4f}")

fresh, stepper = waves(16, 65), net.stepper(16)
low, _, high = np.stack([stepper.step(fresh[:, t]) for t in range(64)]).T
inside = (low < fresh[:, 1:, 0]) & (fresh[:, 1:, 0] < high)
print(f"{inside.mean():.0%} of new values lie between the 10th and the 90th percentile")
