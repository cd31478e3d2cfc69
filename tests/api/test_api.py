"""The Python API: its calls, and what it says about bad input."""

import inspect
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import mamba_rt
from backends import assert_close, assert_same_bits
from mamba_rt import MambaError, Model
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from specimens import model, network, tokens

GOLDEN = Path(__file__).parents[1] / "golden" / "mamba2-hf"


@pytest.fixture(scope="module")
def small():
    return model("mamba2", "cpu-f32", tie_embeddings=False)


def test_load_forward_gradients_generate_and_save(tmp_path):
    loaded, ids = mamba_rt.load(GOLDEN, device="cpu"), tokens(2, 9)
    logits, _ = loaded.forward(ids)
    assert (logits.shape, logits.dtype) == ((2, 9, loaded.vocab_size), np.float32)

    loss, grads = loaded.gradients(ids[:, :-1], ids[:, 1:])
    stored = load_file(GOLDEN / "model.safetensors")
    assert {name: grad.shape for name, grad in grads.items()} == {name: each.shape for name, each in stored.items()}
    assert_close(loss, -np.mean(loaded.score(ids)), "cpu-f32")

    new = loaded.generate(ids.tolist(), max_new_tokens=16, temperature=0)
    assert [len(each) for each in new] == [16, 16] and [each[0] for each in new] == logits[:, -1].argmax(1).tolist()
    assert type(new[0][0]) is int

    for dialect in ("mamba-ssm", "transformers"):
        loaded.save(tmp_path / dialect, dialect=dialect)
        again = mamba_rt.load(tmp_path / dialect, device="cpu")
        assert_same_bits(again.forward(ids)[0], logits)
        assert again.stop_ids == loaded.stop_ids


def test_a_named_tokenizer_is_used_and_saved(tmp_path):
    model("mamba2", "cpu-f32", vocab_size=256).save(tmp_path / "bare")
    mamba_rt.load(tmp_path / "bare", device="cpu", tokenizer="bytes").save(tmp_path / "whole")
    loaded = mamba_rt.load(tmp_path / "whole", device="cpu")
    assert (loaded.encode("é"), loaded.decode([195, 169]), loaded.decode([])) == ([195, 169], "é", "")


def test_saving_never_fetches_the_default_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("mamba_rt.checkpoint.Checkpoint.tokenizer", lambda self: pytest.fail("may need the network"))
    mamba_rt.load(GOLDEN, device="cpu").save(tmp_path)
    assert (tmp_path / "model.safetensors").exists()


def test_generate_and_stream_take_the_same_arguments():
    streaming = dict(inspect.signature(Model.stream).parameters)
    del streaming["logprobs"]
    assert streaming == dict(inspect.signature(Model.generate).parameters)


def test_nothing_in_gives_nothing_out(small):
    assert (small.generate([]), small.generate([[1]], 0), small.score([]), len(small.read([]))) == ([], [[]], [], 0)


def test_numpy_values_serve_as_arguments(small):
    given = small.generate(tokens(2, 3).astype(np.uint8), np.int64(4), np.float32(0.5), seed=np.arange(2))
    assert given == small.generate(tokens(2, 3).tolist(), 4, 0.5, seed=[0, 1])


def test_without_a_seed_each_prompt_draws_its_own(small):
    first, second = small.generate([[1], [1]], 30)
    assert first != second


@pytest.mark.parametrize("extreme", [1e-300, 1e300])
def test_extreme_settings_still_give_ids(small, extreme):
    (new,) = small.generate([[1, 2]], 5, extreme, repetition_penalty=extreme, top_p=min(extreme, 1), top_k=2**31 - 1)
    assert len(new) == 5 and max(new) < 61


def test_weights_that_are_not_finite_are_reported():
    broken = network("mamba2", "cpu-f32")
    broken.parameters.write("backbone.norm_f.weight", np.full(32, np.nan))
    for call in (Model(broken).generate, Model(broken).score):
        with pytest.raises(MambaError, match="not finite"):
            call([[1, 2]])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m: m.forward([1, 2]), r"\(sequences, length\)"),
        (lambda m: m.forward([[1, 2], [3]]), "differ in length"),
        (lambda m: m.forward([[]]), "empty"),
        (lambda m: m.forward([[0.5]]), "float64"),
        (lambda m: m.forward([[64]]), "id 64 .* vocabulary of 64"),
        (lambda m: m.forward([[-1]]), "id -1"),
        (lambda m: m.forward([[2**70]]), "token ids"),
        (lambda m: m.forward([[1]], state="old"), "must be a State"),
        (lambda m: m.forward([[1]], m.forward([[1], [2]])[1]), "holds 2 sequences"),
        (lambda m: m.gradients([[1, 2]], [[1]]), "shape"),
        (lambda m: m.gradients([[1]], [[99]]), "id 99 in targets"),
        (lambda m: m.generate("text"), "must be a list"),
        (lambda m: m.generate(None), "must be a list"),
        (lambda m: m.generate([1, 2]), "prompt 0 must be text or a list"),
        (lambda m: m.generate([[1], []]), "prompt 1 must not be empty"),
        (lambda m: m.generate([[1], [1000]]), "id 1000 in prompt 1"),
        (lambda m: m.generate(["text"]), "no tokenizer"),
        (lambda m: m.stream([[1]], stop="x"), "no tokenizer"),
        (lambda m: m.generate([[1]], -1), "max_new_tokens"),
        (lambda m: m.generate([[1]], 1.5), "max_new_tokens"),
        (lambda m: m.generate([[1, 2]], 2**31 - 1), "up to 2,147,483,647 tokens"),
        (lambda m: m.stream([[1]], temperature=-1), "temperature"),
        (lambda m: m.generate([[1]], temperature=float("nan")), "temperature"),
        (lambda m: m.generate([[1]], top_p=0), "top_p"),
        (lambda m: m.generate([[1]], min_p=2), "min_p"),
        (lambda m: m.generate([[1]], repetition_penalty=0), "repetition_penalty"),
        (lambda m: m.generate([[1]], seed=[1, 2]), "'seed' .* each of 1 prompts"),
        (lambda m: m.generate([[1]], stop_ids=[64]), "id 64 in 'stop_ids'"),
        (lambda m: m.generate([[1]], batch_size=0), "batch_size"),
        (lambda m: m.read([[]]), "sequence 0 must not be empty"),
        (lambda m: m.score([[1, 99]]), "id 99"),
        (lambda m: m.save("unused", dialect="onnx"), "'onnx'"),
        (lambda m: Model(m._network, ByteTokenizer()).generate([""]), "empty"),
        (lambda m: mamba_rt.load("./absent", device="cpu"), "absent"),
        (lambda m: mamba_rt.load(GOLDEN, device="gpu"), "'gpu'"),
        (lambda m: mamba_rt.load(GOLDEN, device="cpu", dtype="float32"), "'float32'"),
    ],
)
def test_bad_input_gets_one_line(small, call, cause):
    with pytest.raises(MambaError, match=cause) as raised:
        call(small)
    assert "\n" not in str(raised.value)
