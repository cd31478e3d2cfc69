"""A tiny Llama's folder with all that an instruction-tuned model brings: a BOS, a template and several end ids."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from checkpoints import copy_of
from mamba_rt.checkpoint.tokenizer import ByteTokenizer

BOS, EOS, END_OF_TURN = 256, 257, 258
TEMPLATE = """{{ bos_token }}{% for message in messages %}
{{ message.role }}: {{ message.content }}<end>
{%- endfor %}
{% if add_generation_prompt %}assistant: {% endif %}
"""
GENERATION = {"eos_token_id": [END_OF_TURN], "do_sample": True, "temperature": 0.6}
HELLO = [{"role": "user", "content": "Hello"}]
HELLO_TEXT = "<s>user: Hello<end>assistant: "


def chat_model(folder):
    pytest.importorskip("tokenizers")
    pytest.importorskip("jinja2")
    copy_of("hybrids/llama", folder, vocab_size=259, bos_token_id=BOS, eos_token_id=END_OF_TURN)
    tensors, random = load_file(folder / "model.safetensors"), np.random.default_rng(0)
    tensors["model.embed_tokens.weight"] = random.normal(size=(259, 32)).astype(np.float32)
    writes_letters = (np.arange(259) // 32 == 3)[:, None]
    tensors["lm_head.weight"] = (random.normal(size=(259, 32)) * writes_letters).astype(np.float32)
    save_file(tensors, folder / "model.safetensors")

    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    added = [{"id": 256 + index, "content": text, **flags} for index, text in enumerate(["<s>", "</s>", "<end>"])]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    opener = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    }
    files = {
        "tokenizer.json": ByteTokenizer.definition()
        | {"added_tokens": added, "post_processor": {"type": "Sequence", "processors": [opener]}},
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
        "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
        "generation_config.json": GENERATION,
    }
    for name, keys in files.items():
        (folder / name).write_text(json.dumps(keys))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def sentence_piece():
    """In Mistral's style: a mark for spaces, of which the first is dropped, and bytes for unknown characters."""
    pytest.importorskip("tokenizers")
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "▁a"]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    mark = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    unmark = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    unmark += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": mark},
        "decoder": {"type": "Sequence", "decoders": unmark},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": ["▁ a"]},
    }
