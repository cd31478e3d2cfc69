"""Continuous batching, streaming, stops and log-probabilities."""

import collections

import numpy as np
import pytest

from backends import GPU, assert_close, assert_same_bits, limit_prefill
from families import MAIN
from mamba_rt import Model
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from mamba_rt.engine import runner
from specimens import model, network, tokens

BACKENDS = ["cpu-f32", "emulator-bf16", *GPU]
each_backend = pytest.mark.parametrize("name", BACKENDS)


def joined(pieces):
    """Each prompt's ids, text, log-probabilities and finish."""
    outputs = collections.defaultdict(lambda: [[], "", [], None])
    for piece in pieces:
        ids, text, logprobs, finish = outputs[piece.index]
        assert finish is None
        outputs[piece.index] = (
            ids + piece.ids,
            text + (piece.text or ""),
            logprobs + (piece.logprobs or []),
            piece.finish,
        )
    return [outputs[index] for index in range(len(outputs))]


def writer(name, text):
    """A model whose greedy continuation of text[0] is text[1:]. No byte may come twice."""
    net, ids = network("mamba2", name, vocab_size=256, n_layer=1, tie_embeddings=False), list(text.encode())
    for key, shape in net.parameters.shapes.items():
        values = np.full(shape, float("norm_f" in key))
        if key in ("backbone.embedding.weight", "lm_head.weight"):
            values[ids[1:] if "head" in key else ids[:-1], range(len(ids) - 1)] = 1
        net.parameters.write(key, values)
    return Model(net, ByteTokenizer())


@each_backend
def test_prompts_with_their_own_settings_share_slots_and_get_their_solo_output(name):
    specimen = model("mamba2", name, n_layer=1, tie_embeddings=False)
    prompts = [tokens(length, seed=length).tolist() for length in (3, 130, 1, 2, 65, 9, 1)]
    settings = {
        "max_new_tokens": [18, 3, 26, 0, 9, 1, 10],
        "temperature": [1, 0, 0.7, 1, 2, 1, 0],
        "top_k": [0, 0, 5, 0, 0, 0, 0],
        "top_p": [1, 1, 1, 1, 0.5, 1, 1],
        "repetition_penalty": [5, 1, 1, 1, 1.5, 1, 2],
        "seed": [1, 2, 3, 4, 5, 6, 2**64 - 1],
        "stop_ids": [[] for _ in prompts],
    }

    def solo(index):
        own = {key: values[index] for key, values in settings.items()}
        return joined(specimen.stream([prompts[index]], logprobs=True, **own))[0]

    unstopped = solo(2)[0]
    settings["stop_ids"][2] = [unstopped[4]]
    alone = [solo(index) for index in range(len(prompts))]
    assert (alone[2][0], alone[2][3]) == (unstopped[: unstopped.index(unstopped[4])], "stop")
    assert [len(alone[index][0]) for index in (0, 1, 3, 4, 5, 6)] == [18, 3, 0, 9, 1, 10]

    for batch_size in (3, 64):
        together = joined(specimen.stream(prompts, logprobs=True, batch_size=batch_size, **settings))
        for (ids, _, logprobs, finish), expected in zip(together, alone, strict=True):
            assert (ids, finish) == (expected[0], expected[3])
            assert_close(logprobs, expected[2], name) if name == "cpu-f32" else assert_same_bits(logprobs, expected[2])


@pytest.mark.parametrize("name", GPU)
@pytest.mark.parametrize("case", MAIN)
def test_a_thousand_prompts(case, name):
    specimen, random = model(case, name), np.random.default_rng(0)
    prompts = [tokens(length, seed=seed) for seed, length in enumerate(random.integers(1, 300, 1000))]
    lengths, options = random.integers(1, 40, 1000), {"top_p": 0.9, "stop_ids": [7]}
    outputs = specimen.generate(prompts, lengths, seed=range(1000), **options)
    for index in range(0, 1000, 37):
        assert [outputs[index]] == specimen.generate([prompts[index]], lengths[index], seed=index, **options)


def test_a_finished_prompt_frees_its_slot():
    pieces = model("mamba2", "cpu-f32").stream([[1], [2], [3], [4]], [12, 3, 3, 3], batch_size=2)
    assert [piece.index for piece in pieces if piece.finish] == [1, 2, 3, 0]


@pytest.mark.parametrize("name", ["emulator-bf16", "cuda-bf16"])
def test_the_device_stays_ahead_and_a_second_call_compiles_nothing(name, monkeypatch):
    net, calls = network("mamba2", name, n_layer=1), collections.Counter()
    specimen, prompts = Model(net), tokens(4, 5)
    specimen.generate(prompts, 8)
    for method in ("compile", "write", "copy", "fetch"):
        real = getattr(net.ops, method)
        monkeypatch.setattr(net.ops, method, lambda *given, m=method, real=real: calls.update([m]) or real(*given))
    stream = specimen.stream(prompts, 16)
    assert len(next(stream).ids) == 8
    assert calls == {"write": 3, "fetch": 2}


def test_streams_can_be_open_side_by_side_or_dropped():
    specimen = model("mamba2", "cpu-f32")
    expected = [specimen.generate([[1, 2]], 6, seed=seed)[0] for seed in (1, 2)]
    dropped = specimen.stream([[5, 6, 7]], 100, repetition_penalty=2)
    next(dropped)
    dropped.close()
    pairs = list(zip(*(specimen.stream([[1, 2]], 6, seed=seed) for seed in (1, 2)), strict=True))
    assert [joined(pieces)[0][0] for pieces in zip(*pairs, strict=True)] == expected


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32"])
def test_stop_strings_are_cut_from_the_text_even_across_pieces(name):
    specimen, stops = writer(name, ">abcdefg€hij"), [[], ["g€h"], ["cdX", "ij!"], ["cd", "bcd", "j"], ["a"]]
    outputs = joined(specimen.stream([">"] * 5, 13, 0, stop=stops))
    assert [(text, finish, len(ids)) for ids, text, _, finish in outputs] == [
        ("abcdefg€hij", "length", 13),
        ("abcdef", "stop", 11),
        ("abcdefg€hij", "length", 13),
        ("a", "stop", 4),
        ("", "stop", 1),
    ]


def test_text_gives_text_and_ids_give_ids():
    specimen = writer("cpu-f32", ">ab€c")
    assert specimen.generate([">", list(b">"), ">"], [6, 6, 3], 0, stop=["c"]) == [
        "ab€",
        list("ab€c".encode()),
        "ab\ufffd",
    ]


@pytest.mark.parametrize("name", ["cpu-f32", "emulator-f32", "cuda-f32", "cuda-bf16"])
def test_scores_and_log_probabilities_follow_the_logits(name, monkeypatch):
    monkeypatch.setattr(runner, "SCORE_BLOCK", 64)
    specimen, prompt = model("mamba2", name, n_layer=1), tokens(140).tolist()
    limit_prefill(specimen._ops, 128)
    ((new, _, logprobs, _),) = joined(specimen.stream([prompt], 9, 1.5, top_k=9, repetition_penalty=2, logprobs=True))
    ids = np.array(prompt + new)
    logits = specimen.forward([ids])[0][0, :-1].astype(np.float64)
    expected = logits[np.arange(148), ids[1:]] - np.log(np.exp(logits).sum(axis=1))
    assert_close(logprobs, expected[-9:], name)
    for actual, count in zip(specimen.score([ids[:130], ids[:1], ids]), (129, 0, 148), strict=True):
        assert_close(actual, expected[:count], "any-f32")
