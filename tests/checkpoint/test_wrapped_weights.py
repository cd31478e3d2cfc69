"""Weights that were saved from a wrapped PyTorch model."""

import pytest
from safetensors.numpy import load_file, save_file

from checkpoints import GOLDEN, assert_same_weights, copy_of, opened, weights_in


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.module.", "module.model.", "policy.net."])
def test_the_wrappers_names_are_ignored(prefix, tmp_path):
    path = copy_of("mamba2-hf", tmp_path) / "model.safetensors"
    tensors = {prefix + name.replace(".mixer", "._fsdp_wrapped_module.mixer"): x for name, x in load_file(path).items()}
    save_file(tensors, path)
    assert_same_weights(weights_in(opened(tmp_path)), weights_in(opened(GOLDEN / "mamba2-hf")))
