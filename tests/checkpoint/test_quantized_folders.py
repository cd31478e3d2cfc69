"""Quantised model folders: our own, and GPTQ and AWQ ones packed here from the formats' definitions."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import mamba_rt
from backends import GPU, assert_close, assert_same_bits, backend
from checkpoints import AWQ_ORDER, GOLDEN, assert_refused, copy_of, opened, words
from mamba_rt.api.model import Model
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.cli import infer
from specimens import tokens

LAYER = "backbone.layers.0.mixer.in_proj"
SCHEMES = {
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 16},
    "act-order": {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True},
    "gptq_v2": {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": "gptq_v2"},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "GEMM", "zero_point": True},
    "awq-gemv": {"quant_method": "awq", "bits": 4, "group_size": 16, "version": "gemv"},
}


def foreign(folder, kind, layers=("in_proj", "out_proj"), case="mamba1-hf", **changes):
    """Gives the layers random codes, and returns the weights that those stand for."""
    copy_of(case, folder, quantization_config=SCHEMES[kind] | changes)
    tensors, random, meant = load_file(folder / "model.safetensors"), np.random.default_rng(0), {}
    for name in [name for name in tensors if name.endswith(tuple(f"{layer}.weight" for layer in layers))]:
        n, k = tensors.pop(name).shape
        group = np.arange(k) // (k if kind == "gptq_v2" else 16)
        group = random.permutation(group) if kind == "act-order" else group
        q, z = random.integers(16, size=(k, n)), random.integers(16, size=(group.max() + 1, n))
        scales = random.uniform(0.005, 0.02, z.shape).astype(np.float16)
        meant[name] = (scales[group].astype(np.float64) * (q - z[group] - (kind in ("gptq", "act-order")))).T
        if kind == "awq":
            parts = {"qweight": words(q, AWQ_ORDER), "qzeros": words(z, AWQ_ORDER), "scales": scales}
        elif kind == "awq-gemv":
            parts = {
                "qweight": words(q.T),
                "qzeros": words(z.T),
                "scales": np.pad(scales.T, [(0, 0), (0, -len(z) % 8)]),
            }
        else:
            parts = {"qweight": words(q.T).T, "qzeros": words(z), "scales": scales, "g_idx": group.astype(np.int32)}
            parts["bias"] = np.zeros(n, np.float16)
        tensors |= {name.removesuffix("weight") + part: np.ascontiguousarray(each) for part, each in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    return meant


def change_tensor(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    if (changed := change(tensors.pop(name))) is not None:
        tensors[name] = np.ascontiguousarray(changed)
    save_file(tensors, folder / "model.safetensors")


def test_the_packing_of_these_tests():
    assert words(np.arange(8)[None], AWQ_ORDER).item() == 0x75316420


@pytest.mark.parametrize("kind", SCHEMES)
def test_gptq_and_awq_load_without_loss_and_save(tmp_path, kind):
    meant = foreign(tmp_path / "in", kind, ("in_proj", "out_proj", *(["x_proj"] if "awq" not in kind else [])))
    model, plain = mamba_rt.load(tmp_path / "in", "cpu", "f64"), opened(GOLDEN / "mamba1-hf", "cpu-f64")
    for name, weights in meant.items():
        held = model._network.parameters.read(name)
        assert_same_bits(held if "x_proj" in name else held.expanded(), weights, name)
        plain.parameters.write(name, weights)
    logits, _ = model.forward(tokens(2, 5))
    assert_close(logits, Model(plain).forward(tokens(2, 5))[0], "cpu-f64")
    model.save(tmp_path / "out")
    assert_same_bits(mamba_rt.load(tmp_path / "out", "cpu", "f64").forward(tokens(2, 5))[0], logits)


@pytest.mark.parametrize("kind", ["gptq", "awq"])
@pytest.mark.parametrize("case", ["hybrids/jamba-moe", "hybrids/granite"])
def test_matrices_that_are_stored_apart_are_joined(tmp_path, case, kind):
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "input_linear"]
    meant = foreign(tmp_path / "packed", kind, layers, case)
    plain = copy_of(case, tmp_path / "plain") / "model.safetensors"
    save_file(load_file(plain) | {name: np.ascontiguousarray(values) for name, values in meant.items()}, plain)
    logits = [mamba_rt.load(tmp_path / each, "cpu", "f64").forward(tokens(2, 5))[0] for each in ("packed", "plain")]
    assert_close(*logits, "cpu-f64")


@pytest.mark.parametrize(
    ("kind", "layers", "word"),
    [("act-order", ["q_proj", "k_proj", "v_proj"], "act-order"), ("gptq", ["q_proj", "v_proj"], "not quantised")],
)
def test_matrices_that_cannot_be_joined_are_refused(tmp_path, kind, layers, word):
    foreign(tmp_path, kind, layers, "hybrids/llama")
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu"), "k_proj", word)


@pytest.mark.parametrize(("kind", "file"), [("gptq", "quantize_config.json"), ("awq", "quant_config.json")])
def test_settings_in_a_file_of_their_own_and_layers_left_plain(tmp_path, kind, file):
    meant = foreign(tmp_path, kind, ["in_proj"])
    (tmp_path / "config.json").write_bytes((GOLDEN / "mamba1-hf" / "config.json").read_bytes())
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu"), "in_proj.weight", "missing")
    keys = {"bits": 4, "group_size": 16} if kind == "gptq" else {"w_bit": 4, "q_group_size": 16}
    (tmp_path / file).write_text(json.dumps(keys))
    parameters = mamba_rt.load(tmp_path, "cpu")._network.parameters
    assert parameters.layouts.keys() == meant.keys()
    assert_same_bits(parameters.read(f"{LAYER}.weight").expanded(), meant[f"{LAYER}.weight"])


@pytest.mark.parametrize("format", ["int8", "fp8", "int4"])
@pytest.mark.parametrize("name", ["cpu-f32", GPU[0]])
def test_a_saved_model_is_the_one_that_was_loaded(tmp_path, name, format):
    backend(name)
    model = mamba_rt.load(GOLDEN / "mamba2-groups-mlp-official", *name.split("-"), quantize=format)
    model.save(tmp_path)
    again, state = mamba_rt.load(tmp_path, *name.split("-"), quantize=format), model.read(tokens(1, 5))
    assert_same_bits(again.forward(tokens(1, 5), state)[0], model.forward(tokens(1, 5), state)[0])


def test_the_stored_format_is_as_documented(tmp_path):
    model = mamba_rt.load(GOLDEN / "mamba2-hf", "cpu", quantize="int4")
    model.save(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    codes, scales, zeros, columns = (tensors[f"{LAYER}.{part}"] for part in ("codes", "scales", "zeros", "columns"))
    weights = (np.concatenate([codes % 16, codes // 16], -1) - zeros[..., None].astype(float)) * scales[..., None]
    held = model._network.parameters.read(f"{LAYER}.weight").expanded()
    assert_same_bits(weights[:, columns >= 0], held[:, columns[columns >= 0]])
    keys = json.loads((tmp_path / "config.json").read_text())
    assert keys["quantization_config"] == {"quant_method": "mamba_rt", "format_version": 1, "format": "int4"}

    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu", quantize="int8"), "already quantised as int4")
    assert_refused(lambda: Checkpoint(tmp_path), "is quantised")  # as training opens it
    assert_refused(lambda: model.save(tmp_path / "other", "transformers"), "transformers", "quantised")
    change_tensor(tmp_path, f"{LAYER}.columns", lambda columns: columns + 1)
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu"), LAYER, "columns")
    keys["quantization_config"]["format_version"] = 2
    (tmp_path / "config.json").write_text(json.dumps(keys))
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu"), "version 2", "newer")


@pytest.mark.parametrize(
    "changes",
    [{"bits": 3}, {"group_size": 0}, {"quant_method": "bitsandbytes"}, {"checkpoint_format": "marlin"}],
    ids=str,
)
def test_other_schemes_are_refused(tmp_path, changes):
    foreign(tmp_path, "gptq", **changes)
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu"), "config.json", *changes)


def test_settings_without_packed_tensors_are_refused(tmp_path):
    foreign(tmp_path, "gptq", layers=())
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu", quantize="int4"), "quantised", "no projection")


@pytest.mark.parametrize(
    ("part", "change", "word"),
    [
        ("g_idx", lambda values: None, "g_idx"),
        ("g_idx", lambda values: values + 1, "group"),
        ("g_idx", lambda values: values - 1, "group"),
        ("scales", lambda values: values[:1], "shape"),
        ("qzeros", lambda values: values.astype(np.float32), "float32"),
        ("qweight", lambda values: values[0], "shape"),
        ("bias", lambda values: values + 1, "no place"),
    ],
)
def test_damaged_tensors_are_refused(tmp_path, part, change, word):
    foreign(tmp_path, "act-order")
    change_tensor(tmp_path, f"{LAYER}.{part}", change)
    assert_refused(lambda: mamba_rt.load(tmp_path, "cpu"), LAYER, word)


def test_the_command_quantises_and_saves(tmp_path, capsys):
    source, saved = str(copy_of("mamba2-hf", tmp_path / "in")), str(tmp_path / "out")
    prompts = tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "123"}\n')
    common = ["--device", "cpu", "--tokenizer", "bytes"]
    infer.main([source, *common, "--quantize", "int4", "--save-model", saved])
    outputs = []
    for model in [source, "--quantize", "int4"], [saved], [source]:
        infer.main([*model, *common, "--prompts", str(prompts), "--logprobs", "--seed", "0", "--max-tokens", "3"])
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != outputs[2]
    with pytest.raises(SystemExit):
        infer.main([source, *common, "--quantize", "int4", "--save-model", f"{source}/."])
    assert "quantization_config" not in (tmp_path / "in" / "config.json").read_text()
