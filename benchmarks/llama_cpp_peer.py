"""llama.cpp as a peer: GGUF files with random weights in the shape of one of our models, and `llama-bench` on them."""

import functools
import json
import subprocess
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from mamba_rt.nn.config import ModelConfig

Shapes = dict[str, tuple[int, ...]]
PROJECTIONS = "ssm_in", "ssm_out", "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"


def write_model(path: Path, config: ModelConfig, type_name: str) -> None:
    """A Mamba-2 or a Llama, with the types that `llama-quantize` would give its tensors."""
    is_mamba, width, matrix_type = config.layers == ("mamba2",), config.d_model, Type[type_name]
    writer = gguf.GGUFWriter(path, "mamba2" if is_mamba else "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.padded_vocab_size)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_block_count(config.n_layer)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    layer = {"attn_norm.weight": (width,)} | (_mamba2 if is_mamba else _llama)(writer, config)

    def add(name: str, shape: tuple[int, ...], type: Type) -> None:
        values = _random(shape, type)
        writer.add_tensor(name, -np.abs(values) if name.endswith("ssm_a") else values, raw_dtype=type)

    head_type = matrix_type
    if matrix_type == Type.Q4_0:
        head_type = Type.Q8_0 if width % 256 else Type.Q6_K
    add("token_embd.weight", (config.padded_vocab_size, width), head_type)
    add("output_norm.weight", (width,), Type.F32)
    for index in range(config.n_layer):
        for name, shape in layer.items():
            add(f"blk.{index}.{name}", shape, matrix_type if name.partition(".")[0] in PROJECTIONS else Type.F32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def tokens_per_second(program: Path, model: Path, threads: int, prompt: int, new: int) -> tuple[float, float]:
    """Of prefill and of decoding, after a run to warm up."""
    options = {"-m": model, "-t": threads, "-p": prompt, "-n": new, "-r": 1, "-o": "json"}
    command = [program, *(str(word) for pair in options.items() for word in pair)]
    prefill, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return prefill["avg_ts"], decode["avg_ts"]


def _mamba2(writer: gguf.GGUFWriter, config: ModelConfig) -> Shapes:
    own, channels = config.mamba2, config.mamba2.channels(config.d_model)
    heads, convolved = channels // own.headdim, channels + 2 * own.ngroups * own.d_state
    writer.add_feed_forward_length(0)
    writer.add_head_count(0)
    writer.add_ssm_conv_kernel(own.d_conv)
    writer.add_ssm_inner_size(channels)
    writer.add_ssm_state_size(own.d_state)
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(own.ngroups)
    return {
        "ssm_in.weight": (channels + convolved + heads, config.d_model),
        "ssm_conv1d.weight": (convolved, own.d_conv),
        "ssm_conv1d.bias": (convolved,),
        "ssm_dt.bias": (heads,),
        "ssm_a": (heads, 1),
        "ssm_d": (heads, 1),
        "ssm_norm.weight": (own.ngroups, channels // own.ngroups),
        "ssm_out.weight": (config.d_model, channels),
    }


def _llama(writer: gguf.GGUFWriter, config: ModelConfig) -> Shapes:
    width, hidden, (heads, key_heads, head_dim) = (
        config.d_model,
        config.mlp_width,
        config.attention.sizes(config.d_model),
    )
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(key_heads)
    return {
        "attn_q.weight": (heads * head_dim, width),
        "attn_k.weight": (key_heads * head_dim, width),
        "attn_v.weight": (key_heads * head_dim, width),
        "attn_output.weight": (width, heads * head_dim),
        "ffn_norm.weight": (width,),
        "ffn_gate.weight": (hidden, width),
        "ffn_up.weight": (hidden, width),
        "ffn_down.weight": (width, hidden),
    }


@functools.cache
def _random(shape: tuple[int, ...], type: Type) -> np.ndarray:
    """One row, repeated: the values do not change the speed."""
    random = np.random.default_rng(0)
    if type == Type.Q6_K:  # which gguf cannot round to: random codes, and a small f16 scale at the end of each block
        blocks = random.integers(256, size=(shape[-1] // 256, gguf.GGML_QUANT_SIZES[type][1]), dtype=np.uint8)
        blocks[:, -2:] = np.float16([1e-4]).view(np.uint8)
        row = blocks.ravel()
    else:
        row = gguf.quantize(random.normal(0, 0.02, shape[-1]).astype(np.float32), type)
    return np.tile(row, (*shape[:-1], 1))
