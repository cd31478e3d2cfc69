"""Config files: each dialect's keys, and options that are honoured or refused by name."""

import json
import math

import pytest

from checkpoints import ABSENT, GOLDEN, assert_refused, copy_of, keys_of
from mamba_rt.checkpoint import Checkpoint, configs
from mamba_rt.checkpoint.families.mamba_ssm import MambaSsm
from mamba_rt.nn.config import Mamba1Config, Mamba2Config, ModelConfig
from mamba_rt.utils import schema


def test_the_first_official_files_leave_out_the_later_keys():
    config = configs.read({"d_model": 2560, "n_layer": 64, "vocab_size": 50277, "ssm_cfg": {}})
    assert (config.layers, config.mamba1, config.padded_vocab_size) == (("mamba1",), Mamba1Config(), 50280)


def test_transformers_keys_overrule_leftover_official_ones():
    leftovers = {"d_model": 768, "n_layer": 24, "ssm_cfg": {}, "pad_vocab_size_multiple": 128, "rms_norm": True}
    assert configs.read(keys_of("mamba1-hf", **leftovers)) == configs.read(keys_of("mamba1-hf"))


def test_falcon_mamba_has_norms_and_its_expand_is_overruled():
    config = configs.read(keys_of("falcon-mamba-hf", expand=16, mixer_rms_eps=ABSENT, time_step_rank="auto"))
    assert config.mamba1 == Mamba1Config(expand=2, dt_rank=None, mixer_rms_eps=1e-6)


def test_codestral_reads_the_same_in_both_its_dialects():
    ported = {"model_type": "mamba2", "hidden_size": 4096, "num_hidden_layers": 64, "vocab_size": 32768}
    ported |= {"norm_before_gate": True, "time_step_limit": [0.0, math.inf], "num_heads": 128}
    native = {"model_type": "mamba", "dim": 4096, "n_layers": 64, "vocab_size": 32768, "n_groups": 8, "rms_norm": True}
    native |= {"residual_in_fp32": True, "fused_add_norm": True, "pad_vocab_size_multiple": 1, "tie_embeddings": False}
    expected = ModelConfig(
        4096, 64, 32768, pad_vocab_size_multiple=1, tie_embeddings=False, mamba2=Mamba2Config(ngroups=8)
    )
    assert configs.read(ported) == configs.read(native) == expected


def test_options_that_change_the_maths_are_honoured():
    options = {"norm_before_gate": True, "dt_limit": [0.01, 0.5], "conv_bias": False, "chunk_size": 40, "d_ssm": 64}
    expected = Mamba2Config(16, headdim=16, dt_limit=(0.01, 0.5), norm_before_gate=True, conv_bias=False)
    assert configs.read(keys_of("mamba2-official", ssm_cfg=options)).mamba2 == expected
    config = configs.read(keys_of("mamba2-hf", time_step_limit=[0.01, 0.5], layer_norm_epsilon=1e-3, use_bias=True))
    assert (config.mamba2.dt_limit, config.norm_eps, config.mamba2.bias) == ((0.01, 0.5), 1e-3, True)


def test_the_real_vocabulary_of_a_transformers_file_holds_until_it_is_resized():
    own = {"format_version": 1, "model": {"vocab_size": 61, "pad_vocab_size_multiple": 8}}
    assert configs.read(keys_of("mamba2-hf", mamba_rt=own)).vocab_size == 61
    assert configs.read(keys_of("mamba2-hf", mamba_rt=own, vocab_size=70)).vocab_size == 70


def test_the_activation_of_a_can_be_chosen():
    folder = GOLDEN / "mamba3-siso-official"
    assert Checkpoint(folder).config.mamba3.A_activation == "heavy_tail"
    assert Checkpoint(folder, a_activation="softplus").config.mamba3.A_activation == "softplus"
    assert_refused(lambda: Checkpoint(folder, a_activation="relu"), "a_activation", "relu")


@pytest.mark.parametrize(
    ("case", "changes", "word"),
    [
        ("mamba2-official", {"ssm_cfg": {"D_has_hdim": True}}, "ssm_cfg.D_has_hdim"),
        ("mamba2-official", {"ssm_cfg": {"d_ssm": 32}}, "ssm_cfg.d_ssm"),
        ("mamba2-official", {"ssm_cfg": {"learnable_init_states": True}}, "ssm_cfg.learnable_init_states"),
        ("mamba2-official", {"ssm_cfg": {"layer": "Mamba4"}}, "Mamba4"),
        ("mamba2-official", {"ssm_cfg": {"headdim": 0}}, "ssm_cfg.headdim"),
        ("mamba2-official", {"ssm_cfg": {"headdim": 48}}, "headdim"),
        ("mamba2-official", {"ssm_cfg": [1]}, "ssm_cfg"),
        ("mamba2-official", {"bidirectional": True}, "bidirectional"),
        ("mamba2-official", {"n_layer": ABSENT}, "n_layer"),
        ("mamba2-official", {"n_layer": 2**30}, "n_layer"),
        ("mamba2-official", {"d_model": ABSENT}, "d_model"),
        ("mamba2-official", {"mamba_rt": {"format_version": 2}}, "version 2"),
        ("mamba2-attention-official", {"attn_cfg": {"causal": ABSENT}}, "attn_cfg.causal"),
        ("mamba2-attention-official", {"attn_cfg": {"mlp_dim": 256}}, "attn_cfg.mlp_dim"),
        ("mamba2-attention-official", {"attn_cfg": {"rotary_emb_interleaved": True}}, "rotary_emb_interleaved"),
        ("mamba2-attention-official", {"attn_cfg": {"num_heads": ABSENT}}, "attn_cfg.num_heads"),
        ("mamba1-hf", {"model_type": "zamba2"}, "zamba2"),
        ("mamba1-hf", {"model_type": ABSENT}, "model_type"),
        ("mamba1-hf", {"hidden_size": ABSENT}, "hidden_size"),
        ("mamba1-hf", {"num_hidden_layers": ABSENT}, "num_hidden_layers"),
        ("mamba1-hf", {"hidden_act": "gelu"}, "hidden_act"),
        ("mamba1-hf", {"intermediate_size": 48}, "intermediate_size"),
        ("mamba1-hf", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("mamba1-hf", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("hybrids/llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("hybrids/llama", {"sliding_window": 4096}, "sliding_window"),
        ("hybrids/llama", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("hybrids/llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic"),
        ("hybrids/llama", {"rope_parameters": {"factor": ABSENT}}, "rope_parameters.factor"),
        ("hybrids/llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("hybrids/llama", {"quantization_config": {"quant_method": "compressed-tensors"}}, "compressed-tensors"),
        ("hybrids/llama", {"quantization": {"bits": 4, "group_size": 64}}, "quantization"),
        ("hybrids/bamba", {"mamba_d_head": 8}, "mamba_d_head"),
        ("hybrids/falcon-h1", {"projectors_bias": True}, "projectors_bias"),
        ("hybrids/falcon-h1", {"ssm_multipliers": [1, 2]}, "ssm_multipliers"),
        ("hybrids/granite", {"layer_types": ["mamba", "sliding_attention", "mamba"]}, "sliding_attention"),
        ("hybrids/granite", {"layer_types": ["mamba"]}, "num_hidden_layers"),
        ("hybrids/granite", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("hybrids/jamba-moe", {"attn_layer_offset": 4}, "attn_layer_offset"),
        ("hybrids/nemotron-h-moe", {"moe_latent_size": 16}, "moe_latent_size"),
        ("hybrids/nemotron-h-moe", {"mlp_bias": True}, "mlp_bias"),
        ("hybrids/nemotron-h", {"layers_block_type": ABSENT, "hybrid_override_pattern": "M?"}, "'?'"),
        ("hybrids/nemotron-h", {"layers_block_type": []}, "layers_block_type"),
        ("mamba2-hf", {"num_heads": 5}, "num_heads"),
        ("mamba2-hf", {"state_size": "many"}, "state_size"),
    ],
)
def test_what_we_cannot_compute_is_refused_by_name(tmp_path, case, changes, word):
    """From the config alone: the folder has no weights."""
    (tmp_path / "config.json").write_text(json.dumps(keys_of(case, **changes)))
    assert_refused(lambda: Checkpoint(tmp_path), "config.json", word)


LLAMA3 = {"factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 32}
OLDER_SPELLINGS = {
    "llama": {"rope_parameters": ABSENT, "rope_theta": 500, "rope_scaling": LLAMA3 | {"rope_type": "llama3"}},
    "bamba": {"rope_parameters": ABSENT, "rope_theta": 1e4, "rope_scaling": None, "partial_rotary_factor": 0.5},
    "falcon-h1": {"mamba_d_head": "auto", "time_step_limit": [0, math.inf], "eos_token_id": [2, 3]},
    "granite": {"layer_types": ABSENT, "layers_block_type": ["mamba", "attention", "mamba"], "time_step_limit": None},
    "jamba-moe": {"sliding_window": None, "dtype": ABSENT, "torch_dtype": "bfloat16"},
    "nemotron-h": {"layers_block_type": ABSENT, "hybrid_override_pattern": "M-M*-", "auto_map": {"AutoModel": "a.B"}},
    "nemotron-h-moe": {"layers_block_type": ["mamba", "moe", "attention", "moe"], "n_groups": 1, "mamba_n_groups": 2},
}


@pytest.mark.parametrize("case", OLDER_SPELLINGS)
def test_older_spellings_give_the_same_model(case):
    assert configs.read(keys_of(f"hybrids/{case}", **OLDER_SPELLINGS[case])) == configs.read(keys_of(f"hybrids/{case}"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = json.dumps(keys_of("mamba2-hf"), indent=1)
    (copy_of("mamba2-hf", tmp_path) / "config.json").write_text(text, encoding, newline="\r\n")
    assert Checkpoint(tmp_path).config == Checkpoint(GOLDEN / "mamba2-hf").config


@pytest.mark.parametrize("content", [b"", b"[]", b'{"d_model": 1, "d_model": 2}', b"\xff\x00\x80", b"[" * 9999])
def test_a_config_that_is_not_one_json_object_is_refused(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    assert_refused(lambda: Checkpoint(tmp_path), "config.json", "JSON")


def test_stop_ids_come_from_the_generation_config_first(tmp_path):
    assert Checkpoint(GOLDEN / "mamba2-official").stop_ids == ()
    (copy_of("mamba2-hf", tmp_path) / "generation_config.json").write_text('{"eos_token_id": [11, 10]}')
    assert Checkpoint(tmp_path).stop_ids == (11, 10)
    (tmp_path / "generation_config.json").unlink()
    assert Checkpoint(tmp_path).stop_ids == (2,)


@pytest.mark.parametrize(
    ("fields", "own"),
    [
        ({"layers": "mamba1", "mamba1": {"dt_rank": 3, "bias": True}, "rms_norm": False}, {}),
        ({"layers": "mamba3", "mamba3": {"is_mimo": True, "mimo_rank": 2}, "d_intermediate": 9}, {}),
        ({"layers": ["mamba2", "mamba2", "attention"], "attention": {"num_heads": 2, "d_conv": 2}}, {}),
        ({"layers": "attention", "attention": {"num_heads": 1, "rotary_emb_dim": 8, "softmax_scale": 0.5}}, {}),
        ({"norm_eps": 1e-6}, {"norm_eps"}),
        ({"layers": "mamba1", "mamba1": {"mixer_rms_eps": 1e-6, "d_state": 4}}, {"mamba1"}),
        ({"layers": "mamba3", "mamba3": {"A_activation": "softplus"}}, {"mamba3"}),
        ({"layers": ["mamba1", "mamba2"], "mamba2": {"d_state": 8}}, {"layers", "mamba2"}),
    ],
)
def test_every_model_can_be_written_down_and_only_what_mamba_ssm_lacks_is_added(fields, own):
    config = schema.build(ModelConfig, {"d_model": 64, "n_layer": 5, **fields})
    keys = MambaSsm().write(config)
    left_out = configs.left_out(config, keys)
    assert set(left_out) == set(own)
    assert configs.read(json.loads(json.dumps(configs.with_own(keys, left_out)))) == config
