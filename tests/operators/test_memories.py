"""The sparse-graph, local-grid and pyramid memories."""

import itertools

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits
from mamba_rt import MambaError
from mamba_rt.operators import graph_wiring, grid_wiring, memory_step, memory_step_backward, pyramid_wiring
from operands import assert_gradients, assert_matches_reference, dtype_of, placed, run

# Cell 3 has no edges, slot 2 has none, one edge comes twice and three are out of range.
SOURCES, TARGETS = [0, 4, 1, 0, 0, 2, 5, -1, 4], [1, 0, 3, 1, 3, 4, 0, 0, 3]
GRAPH = graph_wiring(SOURCES, TARGETS, cells=5, slots=4)
GRID = grid_wiring(3, 4, radius=2, diagonals=False)
PYRAMID = pyramid_wiring(6, 10, stride=2, hubs=3)  # its hubs' edges are cut in two pieces


def draw(wiring, heads=2, latent=3, width=4, shared=False, decay=None, batch=2, dtype=np.float64):
    """The step's inputs, and its results' gradients."""
    random, wide = np.random.default_rng(0), np.promote_types(dtype, np.float32)

    def normal(*shape, dtype=dtype):
        return random.standard_normal((batch, *shape)).astype(dtype)

    q, v = normal(wiring.cells, heads, latent), normal(wiring.cells, 1 if shared else heads, width)
    state, d_state = (normal(wiring.slots, heads, latent, width, dtype=wide) for _ in range(2))
    decays = np.asarray(random.uniform(0.5, 1, (heads, latent) if decay is None else decay), wide)
    weights = [normal(wiring.cells, wiring.hubs)] if wiring.hubs else []
    return [q, v, decays, state, *weights], (normal(wiring.cells, *[3] * bool(wiring.hubs), heads, width), d_state)


def read(q, slot):
    return np.einsum("bhl,bhle->bhe", q, slot)


def outer(q, v):
    return q[..., None] * v[..., None, :]


def local_reads(q, state, height, width, radius=1, diagonals=True, itself=True):
    y, places = np.zeros((*q.shape[:3], state.shape[-1])), list(enumerate(np.ndindex(height, width)))
    for (cell, here), (slot, there) in itertools.product(places, places):
        near, far = sorted(np.abs(np.subtract(here, there)))
        if far <= radius and (diagonals or near == 0) and (itself or far > 0):
            y[:, cell] += read(q[:, cell], state[:, slot])
    return y


def test_a_graph_reads_and_writes_along_each_edge():
    (q, v, _, state), _ = draw(GRAPH)
    y, after = np.zeros_like(v), 0.9 * state
    for cell, slot in zip(SOURCES, TARGETS, strict=True):
        if 0 <= cell < 5 and 0 <= slot < 4:
            y[:, cell] += read(q[:, cell], state[:, slot])
            after[:, slot] += outer(q[:, cell], v[:, cell])
    for found, expected in zip(memory_step(q, v, 0.9, state, wiring=GRAPH), (y, after), strict=True):
        assert_close(found, expected, "cpu-f64")


@pytest.mark.parametrize("options", [*itertools.product([0, 1, 2, 9], [False, True], [False, True])], ids=str)
def test_a_grid_reads_its_neighbours_and_writes_itself(options):
    wiring = grid_wiring(3, 4, **dict(zip(["radius", "diagonals", "itself"], options, strict=True)))
    (q, v, decay, state), _ = draw(wiring, shared=True, decay=(2,))
    y, after = memory_step(q, v, decay, state, wiring=wiring)
    assert_close(y, local_reads(q, state, 3, 4, *options), "cpu-f64")
    assert_close(after, decay[:, None, None] * state + outer(q, v), "cpu-f64")


@pytest.mark.parametrize(("coarse_read", "weighted"), [("pool", True), ("tile", False)])
def test_a_pyramid_reads_three_ways_and_writes_upwards(coarse_read, weighted):
    wiring = pyramid_wiring(4, 6, stride=2, hubs=3, itself=False, coarse_read=coarse_read)
    (q, v, decay, state, weights), _ = draw(wiring)
    y, after = memory_step(q, v, decay, state, weights if weighted else None, wiring=wiring)

    reads, expected, changes = np.zeros_like(y), decay[..., None] * state, outer(q, v)
    reads[:, :24, 0] = local_reads(q[:, :24], state[:, :24], 4, 6, itself=False)
    reads[:, 24:, 0] = local_reads(q[:, 24:], state[:, 24:], 2, 3, itself=False)
    for cell, hub in np.ndindex(30, 3):
        weight = weights[:, cell, hub, None, None] if weighted else 1 / 3
        reads[:, cell, 1] += weight * read(q[:, cell], state[:, 30 + hub])
    for cell, (row, col) in enumerate(np.ndindex(4, 6)):
        above = 24 + row // 2 * 3 + col // 2
        reads[:, cell, 2] = read(q[:, cell], state[:, above if coarse_read == "pool" else 24 + row % 2 * 3 + col % 3])
        expected[:, above] += changes[:, cell]
    expected[:, :30] += changes
    expected[:, 30:] += changes.sum(axis=1, keepdims=True) / 3
    assert_close(y, reads, "cpu-f64")
    assert_close(after, expected, "cpu-f64")


@pytest.mark.parametrize(("wiring", "shared", "decay"), [(GRAPH, False, ()), (GRID, True, (2,)), (PYRAMID, True, None)])
def test_gradients(wiring, shared, decay, monkeypatch):
    inputs, (dy, d_state) = draw(wiring, shared=shared, decay=decay)
    with monkeypatch.context() as patch:
        patch.setattr("mamba_rt.backends.reference.extras.memories.AT_ONCE", 100)
        gradients = memory_step_backward(dy, *inputs, wiring=wiring, d_state=d_state)[: len(inputs)]
    assert_gradients(
        lambda *given: memory_step(*map(np.asarray, given), wiring=wiring), inputs, (dy, d_state), gradients
    )


def check(name, wiring, inputs, d_outputs):
    options = {"wiring": wiring, "d_state": d_outputs[1]}
    found = assert_matches_reference(name, memory_step, *inputs, wiring=wiring)
    return *found, *assert_matches_reference(name, memory_step_backward, d_outputs[0], *inputs, **options)


@pytest.mark.parametrize("name", ["cpu-f32", "cpu-bf16", "emulator-bf16", *GPU])
def test_kernels_and_a_row_alone_has_the_same_bits(name):
    inputs, d_outputs = draw(PYRAMID, latent=5, width=12, shared=True, dtype=dtype_of(name))
    together = check(name, PYRAMID, inputs, d_outputs)
    (q, v, decay, state, weights), (dy, d_state) = inputs, d_outputs
    alone = check(name, PYRAMID, [q[1:], v[1:], decay, state[1:], weights[1:]], (dy[1:], d_state[1:]))
    for index in 0, 1, 2, 3, 5:
        assert_same_bits(alone[index], together[index][1:])


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-bf16", "cuda-bf16"])
def test_what_is_absent_reads_as_its_default_and_has_no_gradient(name):
    (q, v, _, state, weights), (dy, _) = draw(PYRAMID, latent=5, width=12, shared=True, dtype=dtype_of(name))
    assert check(name, PYRAMID, [q, v], (dy, None))[4:] == (None, None, None)
    spelled_out = q, v, np.ones((), state.dtype), state, np.full_like(weights, 1 / 3)
    found, expected = (run(name, memory_step, *inputs, wiring=PYRAMID) for inputs in ((q, v, None, state), spelled_out))
    for pair in zip(found, expected, strict=True):
        assert_close(*pair, name)


def crowded_graph():
    """A few slots have most of the edges."""
    random = np.random.default_rng(1)
    return graph_wiring(random.integers(-1, 91, 700), random.zipf(1.4, 700) - 1, cells=90, slots=37)


@pytest.mark.parametrize("name", [pytest.param("emulator-f32", marks=pytest.mark.thorough), *GPU])
@pytest.mark.parametrize(
    ("wiring", "sizes"),
    [
        (GRAPH, {"heads": 1, "latent": 1, "width": 1, "decay": ()}),
        (GRAPH, {"heads": 1, "latent": 300, "width": 260, "decay": ()}),
        (graph_wiring([], [], cells=2, slots=3), {"decay": (2,)}),
        (crowded_graph(), {"heads": 3, "latent": 9, "width": 37, "decay": (3,)}),
        (grid_wiring(7, 5), {"heads": 4, "latent": 32, "width": 64, "shared": True, "batch": 3}),
        (pyramid_wiring(12, 9, stride=3, hubs=2, coarse_read="tile"), {"latent": 18, "width": 130}),
        (pyramid_wiring(64, 64, stride=16, diagonals=False), {"heads": 1, "latent": 4, "width": 8, "batch": 1}),
    ],
)
def test_kernels_at_other_sizes(name, wiring, sizes):
    check(name, wiring, *draw(wiring, **sizes, dtype=dtype_of(name)))


@pytest.mark.parametrize("name", [pytest.param("emulator-f16", marks=pytest.mark.thorough), *GPU])
def test_arrays_may_be_unaligned_views(name):
    def view(array):
        room = np.zeros((*array.shape[:2], array[0, 0].size + 3), array.dtype)
        room[..., 1:-2] = array.reshape(*array.shape[:2], -1)
        return room[..., 1:-2].reshape(array.shape)

    (q, v, decay, state, weights), d_outputs = draw(PYRAMID, width=8, dtype=dtype_of(name))
    check(name, PYRAMID, [view(q), view(v), decay, view(state), view(weights)], [*map(view, d_outputs)])


def test_refusals():
    (q, v, decay, state), (dy, _) = draw(GRID)
    for message, attempt in {
        "'wiring' must come from .* ndarray$": lambda: memory_step(q, v, wiring=np.eye(12)),
        "'q' .* cells = 5": lambda: memory_step(q, v, wiring=GRAPH),
        "'state' .* slots = 12": lambda: memory_step(q, v, decay, state[:, :5], wiring=GRID),
        "'decay' must have the shape": lambda: memory_step(q, v, decay[0], state, wiring=GRID),
        "'decay' must be a number": lambda: memory_step(q, v, np.nan, state, wiring=GRID),
        "'hub_weights' needs": lambda: memory_step(q, v, hub_weights=q[..., 0], wiring=GRID),
        "'d_out' must have the shape": lambda: memory_step_backward(dy[:, :, :1], q, v, wiring=GRID),
        "'targets' must have the shape": lambda: graph_wiring([0, 1], [0], cells=2, slots=2),
        "'sources' must be int64": lambda: graph_wiring([0.5], [0], cells=2, slots=2),
        "'radius' must be from 0": lambda: grid_wiring(3, 3, radius=-1),
        "fewer than 2..30": lambda: grid_wiring(50_000, 50_000),
        "'stride' must divide": lambda: pyramid_wiring(4, 6, stride=4),
        "'coarse_read' must be one of": lambda: pyramid_wiring(4, 6, stride=2, coarse_read="mod"),
        "'sources' must be on the host": lambda: graph_wiring(
            placed("emulator-f32", np.arange(1)), [0], cells=1, slots=1
        ),
    }.items():
        with pytest.raises(MambaError, match=message):
            attempt()
