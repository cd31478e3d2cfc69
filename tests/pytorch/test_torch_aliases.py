"""Other people's code on `install()`: transformers' models must give what their own slow path gives."""

import contextlib
import importlib
import importlib.util
import sys
import types
from unittest import mock

import pytest

pytest.importorskip("torch")

import torch
from places import assert_all_close, opened

from mamba_rt import MambaError, pytorch
from mamba_rt.pytorch import ops

NAMES = "mamba_ssm", "causal_conv1d"
SIZES = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
BAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16, "intermediate_size": 48}
MODELS = {
    "Mamba": ({"state_size": 16}, {"mamba1_mixer", "mamba1_scan", "conv"}),
    "Mamba2": (
        {"num_heads": 4, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 16},
        {"mamba2_mixer", "mamba2_scan", "conv"},
    ),
    "Bamba": (
        {**BAMBA, "attn_layer_indices": [1], "num_attention_heads": 4, "num_key_value_heads": 2},
        {"mamba2_mixer", "mamba2_scan", "conv"},
    ),
}


@contextlib.contextmanager
def without_mamba_ssm():
    """Whatever takes those names meanwhile loses them afterwards."""

    def remove():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.split(".")[0] in NAMES}

    before = remove()
    sys.modules.update(dict.fromkeys(NAMES))  # importing a name that maps to None fails
    try:
        yield
    finally:
        remove()
        sys.modules.update(before)


def fresh_model_class(family):
    """transformers picks its kernels as a modelling file is imported, so this runs a copy of that file."""
    name = f"transformers.models.{family.lower()}.modeling_{family.lower()}"
    module = importlib.util.module_from_spec(importlib.import_module(name).__spec__)
    module.__spec__.loader.exec_module(module)
    return getattr(module, f"{family}ForCausalLM")


def results(model, tokens):
    out = model.train()(tokens, labels=tokens, use_cache=False)
    out.loss.backward()
    found = {"logits": out.logits, **{key: each.grad for key, each in model.named_parameters()}}
    options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return found | {"decoded": torch.stack(model.eval().generate(tokens[:, :9], **options).logits)}


@pytest.mark.parametrize("name", ["cpu-f32", "cuda-f32"])
@pytest.mark.parametrize("family", MODELS)
def test_transformers_trains_and_generates_on_our_kernels(family, name, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from transformers.integrations import hub_kernels

    # Newer releases use mamba_ssm only for CUDA tensors.
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)
    (options, passes), special = MODELS[family], {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    config = getattr(transformers, f"{family}Config")(**SIZES, **options, **special)
    torch.manual_seed(0)
    tokens = torch.randint(64, (2, 40))
    with opened(name) as (device, _), without_mamba_ssm(), mock.patch.object(ops, "run", wraps=ops.run) as run:
        slow = fresh_model_class(family)(config)
        expected = results(slow, tokens)
        assert not run.called
        pytorch.install()
        fast = fresh_model_class(family)(config)
        fast.load_state_dict(slow.state_dict())
        found = results(fast.to(device), tokens.to(device))
    assert {call.args[0] for call in run.call_args_list} == passes
    assert_all_close(found, expected, name)


def test_the_usual_imports_resolve_and_the_rest_fail_by_name():
    with without_mamba_ssm():
        pytorch.install()
        pytorch.install()
        from causal_conv1d import causal_conv1d_fn
        from mamba_ssm import Mamba
        from mamba_ssm.ops.triton.layernorm_gated import RMSNorm

        assert (causal_conv1d_fn, Mamba, RMSNorm) == (pytorch.causal_conv1d_fn, pytorch.Mamba, pytorch.RMSNormGated)
        assert importlib.util.find_spec("mamba_ssm.modules.mamba2")
        with pytest.raises(ImportError, match=r"mamba_ssm\.distributed"):
            importlib.import_module("mamba_ssm.distributed")


def test_install_comes_too_late_once_the_real_package_is_imported():
    with without_mamba_ssm(), pytest.raises(MambaError, match="mamba_ssm has already been imported"):
        sys.modules["mamba_ssm"] = types.ModuleType("mamba_ssm")
        pytorch.install()
