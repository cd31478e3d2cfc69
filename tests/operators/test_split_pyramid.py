"""The pyramid whose three banks each have their own query, width and decay."""

import typing

import numpy as np
import pytest

from backends import GPU, assert_close
from mamba_rt import MambaError
from mamba_rt.operators import (
    memory_step,
    pyramid_wiring,
    split_pyramid_step,
    split_pyramid_step_backward,
    split_pyramid_wiring,
)
from mamba_rt.operators.wiring import Route
from operands import assert_gradients, assert_matches_reference, dtype_of

ROUTES = typing.get_args(Route)
PATCHES, CELLS, SLOTS, LATENTS = 24, 30, (24, 6, 3), (3, 5, 2)
SOME = "coarse_from_hub", "patch_to_hub", "patch_from_patch"


def wired(without=()):
    return split_pyramid_wiring(4, 6, stride=2, hubs=3, radius=0, without=without)


def draw(value_heads=1, dtype=np.float64):
    """The three queries, v, the three decays, the three states and the hub weights; and the results' gradients."""
    random, wide = np.random.default_rng(0), np.promote_types(dtype, np.float32)

    def normal(*shape, dtype=dtype):
        return random.standard_normal((2, *shape)).astype(dtype)

    def states():
        return [normal(slots, 2, latent, 4, dtype=wide) for slots, latent in zip(SLOTS, LATENTS, strict=True)]

    q, v = [normal(CELLS, 2, latent) for latent in LATENTS], normal(CELLS, value_heads, 4)
    decays = [np.asarray(random.uniform(0.5, 1, shape), wide) for shape in ((), (2, 5), (2,))]
    return [*q, v, *decays, *states(), normal(CELLS, 3)], [*(normal(CELLS, 2, 4) for _ in range(3)), *states()]


def nested(flat):
    return flat[:3], flat[3], flat[4:7], flat[7:10], flat[10]


def step(*flat, wiring):
    y, state = split_pyramid_step(*nested(flat), wiring=wiring)
    return *y, *state


def step_backward(*flat, wiring):
    dq, dv, d_decay, d_state, d_weights = split_pyramid_step_backward(
        flat[:3], *nested(flat[6:]), wiring=wiring, d_state=flat[3:6]
    )
    return *dq, dv, *d_decay, *d_state, d_weights


@pytest.mark.parametrize("without", [(), *((route,) for route in ROUTES), ROUTES], ids=str)
def test_each_route_does_its_part_unless_it_is_switched_off(without):
    inputs, _ = draw()
    q, v, decay, state, weights = nested(inputs)
    y = np.zeros((3, 2, CELLS, 2, 4))
    after = [decay[0] * state[0], decay[1][..., None] * state[1], decay[2][:, None, None] * state[2]]
    for cell in range(CELLS):
        hubs = [(2, "hub", hub, weights[:, cell, hub, None, None]) for hub in range(3)]
        if cell < PATCHES:
            kind, slots = "patch", [(0, "patch", cell, 1), (1, "coarse", cell // 12 * 3 + cell % 6 // 2, 1)]
        else:
            kind, slots = "coarse", [(1, "coarse", cell - PATCHES, 1)]
        for bank, name, slot, weight in slots + hubs:
            query = weight * q[bank][:, cell]
            if f"{kind}_from_{name}" not in without:
                y[bank, :, cell] += np.einsum("bhl,bhle->bhe", query, state[bank][:, slot])
            if f"{kind}_to_{name}" not in without:
                after[bank][:, slot] += query[..., None] * v[:, cell, :, None]
    for found, expected in zip(step(*inputs, wiring=wired(without)), [*y, *after], strict=True):
        assert_close(found, expected, "cpu-f64")


def test_with_one_query_and_even_weights_it_is_the_plain_pyramid():
    options = {"stride": 2, "hubs": 3, "diagonals": False, "coarse_read": "tile"}
    (q, _, _, v, *_), _ = draw()
    state = np.random.default_rng(1).standard_normal((2, CELLS + 3, 2, 3, 4))
    y, after = memory_step(q, v, 0.9, state, wiring=pyramid_wiring(4, 6, **options))
    banks = np.split(state, [PATCHES, CELLS], axis=1)
    reads, states = split_pyramid_step([q] * 3, v, [0.9] * 3, banks, wiring=split_pyramid_wiring(4, 6, **options))
    assert_close(sum(reads), y.sum(axis=2), "cpu-f64")
    assert_close(np.concatenate(states, axis=1), after, "cpu-f64")


@pytest.mark.parametrize(("without", "value_heads"), [((), 1), (SOME, 2)])
def test_gradients(without, value_heads):
    (inputs, d_outputs), wiring = draw(value_heads), wired(without)
    gradients = step_backward(*d_outputs, *inputs, wiring=wiring)
    assert_gradients(lambda *given: step(*map(np.asarray, given), wiring=wiring), inputs, d_outputs, gradients)


def check(name, without, value_heads):
    inputs, d_outputs = draw(value_heads, dtype_of(name))
    assert_matches_reference(name, step, *inputs, wiring=wired(without))
    assert_matches_reference(name, step_backward, *d_outputs, *inputs, wiring=wired(without))


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-bf16", *GPU])
def test_kernels(name):
    check(name, (), 1)


@pytest.mark.parametrize("name", [pytest.param("emulator-f32", marks=pytest.mark.thorough), *GPU])
def test_kernels_with_routes_switched_off(name):
    check(name, SOME, 2)


def test_what_is_absent_has_no_gradient():
    inputs, d_outputs = draw()
    gradients = split_pyramid_step_backward(d_outputs[:3], inputs[:3], inputs[3], [0.5, None, 1], wiring=wired())
    assert gradients[2:] == ((None,) * 3, (None,) * 3, None)


def test_refusals():
    (q, v, decay, state, _), wiring = nested(draw()[0]), wired()
    for message, attempt in {
        "'wiring' must come from split": lambda: split_pyramid_step(q, v, wiring=wiring.patch),
        "'q' must be a list of three": lambda: split_pyramid_step(q[0], v, wiring=wiring),
        "'decay' must be a list of three": lambda: split_pyramid_step(q, v, 0.9, wiring=wiring),
        r"'state\[0\]' must have the shape": lambda: split_pyramid_step(q, v, decay, state[::-1], wiring=wiring),
        "'v' must be float32": lambda: split_pyramid_step([*q[:2], q[2].astype("f4")], v, wiring=wiring),
        "'without.* must be one of": lambda: wired(["hub_to_patch"]),
    }.items():
        with pytest.raises(MambaError, match=message):
            attempt()
