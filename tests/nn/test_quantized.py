"""Quantised weights: the rounding, the products, and whole models."""

import functools

import numpy as np
import pytest

import mamba_rt
from backends import GPU, assert_close, assert_same_bits, backend, tensor
from checkpoints import CASES, GOLDEN, assert_refused, opened
from families import config_of
from mamba_rt.api.model import Model
from mamba_rt.backends import planning_backend
from mamba_rt.backends.interface.quantized import Layout
from mamba_rt.backends.interface.runtime import Parameter
from mamba_rt.engine.loop import Loop
from mamba_rt.engine.runner import Room
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.quantization import layouts_for, quantize
from specimens import tokens, weights_of

FORMATS = "int8", "fp8", "int4"


def matrix_of(format, rows, labels):
    random = np.random.default_rng(0)
    values = random.normal(size=(rows, len(labels))) * random.lognormal(size=(rows, 1))
    values[::3, ::5] *= 1e-4  # subnormal in fp8
    values[1], values[2], values[4] = 0, abs(values[2]), -abs(values[4])
    return values, quantize(values, Layout.of(format, values.shape, labels))


def assert_product(name, format, rows, labels, batches):
    """Exact but for the f32 sums, and the same bits for a token among any number."""
    ops, (_, matrix) = backend(name, isolate=True), matrix_of(format, rows, labels)
    weight, bias = ops.quantized(matrix.layout), np.linspace(-3, 3, rows, dtype=np.float32)
    ops.write_quantized(weight, matrix)
    assert_same_bits(ops.read_quantized(weight).expanded(), matrix.expanded())

    x = np.random.default_rng(1).normal(size=(max(batches), len(labels))).astype(ops.dtype)
    others = weight, Parameter(tensor(ops, bias)), True
    results = [
        ops.read(ops.compile(functools.partial(ops.quantized_linear, tensor(ops, x[:m]), *others))()) for m in batches
    ]
    expected = x.astype(np.float64) @ matrix.expanded().T + bias
    assert np.abs(results[-1] - expected).max() <= 1e-5 * np.abs(expected).max()
    for result in results[:-1]:
        assert_same_bits(result, results[-1][: len(result)], f"{len(result)} tokens")


def quantized_and_expanded(config, name, format):
    """A quantised model, and a plain one in f64 with the weights that it stands for."""
    made = LanguageModel(backend(name), config, choose_layouts=lambda shapes: layouts_for(shapes, format))
    plain, layouts = LanguageModel(backend("cpu-f64"), config), made.parameters.layouts
    for key, values in weights_of(config).items():
        values = quantize(values, layouts[key]) if key in layouts else values
        made.parameters.write(key, values)
        plain.parameters.write(key, values.expanded() if key in layouts else values)
    return made, plain


@pytest.mark.parametrize("format", FORMATS)
def test_each_weight_is_within_half_a_step(format):
    values, matrix = matrix_of(format, 9, np.arange(384) // 128)
    groups, error = values.reshape(9, 3, 128), abs(matrix.expanded() - values).reshape(9, 3, 128)
    if format == "fp8":
        bound = np.maximum(abs(groups) / 16, abs(groups).max(-1, keepdims=True) / 448 / 1024)
    else:
        span = groups.max(-1, keepdims=True, initial=0) - groups.min(-1, keepdims=True, initial=0)
        bound = span / {"int8": 255, "int4": 15}[format] / 2
    assert (error <= 1.001 * bound).all()
    assert matrix.codes.nbytes == values.size // (2 if format == "int4" else 1)


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_that_is_not_finite_stays_so(format):
    values = np.ones((3, 32), np.float32)
    values[0, 3], values[1, 5] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        expanded = quantize(values, Layout.of(format, values.shape, np.zeros(32, int))).expanded()
    assert np.isfinite(expanded).all(axis=1).tolist() == [False, False, True]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", ["cpu-f32", "numpy-f32", "emulator-bf16", "emulator-f16", *GPU])
def test_a_product(name, format):
    assert_product(name, format, 70, np.arange(256) // 128, [3] if name == "numpy-f32" else [1, 3])


@pytest.mark.parametrize("size", [20, 64, 300])
@pytest.mark.parametrize("name", ["cpu-f32", "numpy-f32", "emulator-bf16", *GPU])
def test_columns_in_any_order_and_groups_of_any_size(name, size):
    labels = np.random.default_rng(0).permutation(380) // size
    assert_product(name, "int4", 33, labels, [3] if name == "numpy-f32" else [1, 70])


@pytest.mark.parametrize("name", ["emulator-bf16", "emulator-f32"])
def test_more_records_than_shared_memory_holds(name):
    assert_product(name, "int8", 130, np.arange(1280) // 128, [1, 9])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("shape", [(10576, 2560), (2560, 5120)])
@pytest.mark.parametrize("name", ["cuda-bf16", "portable-bf16"])
def test_real_sizes(name, shape, format):
    assert_product(name, format, shape[0], np.arange(shape[1]) // 128, [1, 2, 17, 300])


@pytest.mark.parametrize("name", ["emulator-bf16", *GPU])
def test_a_lone_token_is_fused_and_has_the_bits_of_a_batch(name):
    made, plain = quantized_and_expanded(config_of("mamba2", d_model=768 if name in GPU else 32), name, "int4")
    model, ids = Model(made), tokens(2, 1)
    together, _ = model.forward(ids)
    assert_close(together, Model(plain).forward(ids)[0], name, slack=3)  # two layers, and both models round
    assert_same_bits(model.forward(ids[:1])[0], together[:1])
    prompts = tokens(2, 1, seed=1)
    assert model.generate(prompts[:1], 6, seed=0)[0] == model.generate(prompts, 6, seed=0)[0]
    names = [launch.name for launch in Loop(made, Room.full(1, 64)).decoder.step().launches]
    if made.ops.dtype.itemsize == 2:
        assert names.count("quantized_gemv_fused") == 2 * made.config.n_layer and "conv_step" not in names


@pytest.mark.parametrize("case", CASES)
def test_every_family_computes_what_its_quantised_weights_stand_for(case):
    model, plain, ids = (
        mamba_rt.load(GOLDEN / case, "cpu", "f64", quantize="int4"),
        opened(GOLDEN / case, "cpu-f64"),
        tokens(2, 9),
    )
    before, parameters = Model(plain).forward(ids)[0], model._network.parameters
    for name in parameters.layouts:
        plain.parameters.write(name, parameters.read(name).expanded())
    assert_close(model.forward(ids)[0], Model(plain).forward(ids)[0], "cpu-f64")
    assert len(parameters.layouts) >= 2 * plain.config.n_layer and not np.allclose(model.forward(ids)[0], before)


def test_the_plain_weights_take_no_memory():
    config = config_of("mamba2", d_model=1024)
    plain = LanguageModel(planning_backend("bf16"), config)
    small = LanguageModel(planning_backend("bf16"), config, choose_layouts=lambda shapes: layouts_for(shapes, "int4"))
    assert small.ops.memory.planned_bytes < 0.3 * plain.ops.memory.planned_bytes


def test_refusals():
    folder, ids = GOLDEN / "mamba2-hf", tokens(1, 4)
    model = mamba_rt.load(folder, "cpu", quantize="int8")
    assert_refused(lambda: model.gradients(ids, ids), "quantised", "gradients")
    assert_refused(lambda: model.forward(ids, mamba_rt.load(folder, "cpu").read(ids)), "another model")
    assert_refused(lambda: mamba_rt.load(folder, "cpu", quantize="int3"), "quantize", "int4")
