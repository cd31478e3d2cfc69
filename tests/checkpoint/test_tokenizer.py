"""Tokenizers: where they come from, and text that survives the trip through ids."""

import json
import sys

import numpy as np
import pytest

from chat_models import sentence_piece
from checkpoints import assert_refused
from mamba_rt import MambaError
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, JsonTokenizer, open_tokenizer
from mamba_rt.checkpoint.tokenizer_files import TokenizerFiles
from mamba_rt.engine.output import OutputStream
from mamba_rt.engine.request import Request, SamplingParams

TEXT = "ROMEO:\r\n  naïve café, 漢字 and 🐍\t\x00 the end "
GPT2 = "openai-community/gpt2"


def special(token, content):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": token, "content": content, "special": True, **flags}


def byte_level():
    """In GPT-2's style, with one merge."""
    pytest.importorskip("tokenizers")
    definition = ByteTokenizer.definition() | {"added_tokens": [special(257, "<|endoftext|>"), special(258, "<stop>")]}
    definition["model"]["vocab"]["th"], definition["model"]["merges"] = 256, ["t h"]
    return definition


def gpt2():
    pytest.importorskip("tokenizers")
    pytest.importorskip("huggingface_hub")
    try:
        return open_tokenizer(GPT2)
    except MambaError as error:
        if "Hub gave" in str(error):
            pytest.skip(str(error))
        raise


MAKERS = {
    "bytes": ByteTokenizer,
    "byte level": lambda: JsonTokenizer(byte_level()),
    "sentence piece": lambda: JsonTokenizer(sentence_piece()),
    "gpt2": gpt2,
}


@pytest.fixture(params=MAKERS, scope="module")
def tokenizer(request):
    return MAKERS[request.param]()


def streamed(tokenizer, ids):
    return list(map(tokenizer.decoder(), [*map(int, ids), None]))


def test_text_streams_back_in_whole_characters_as_soon_as_they_end(tokenizer):
    pieces = streamed(tokenizer, tokenizer.encode(TEXT))
    assert "".join(pieces) == TEXT and pieces[-1] == ""


def test_a_batch_gives_each_text_its_own_ids(tokenizer):
    texts = [TEXT, "", "a"]
    assert [ids.tolist() for ids in tokenizer.encode_batch(texts)] == [
        tokenizer.encode(each).tolist() for each in texts
    ]
    assert_refused(lambda: tokenizer.encode("ab\ud800"), "Unicode", "2")


def test_broken_characters_and_unknown_ids_give_valid_text(tokenizer):
    snake, letter = tokenizer.encode("🐍").tolist(), tokenizer.encode("a").tolist()
    assert set("".join(streamed(tokenizer, snake[:-1]))) == {"\ufffd"}
    assert "".join(streamed(tokenizer, [*letter, tokenizer.vocab_size, 2**40])) == "a\ufffd\ufffd"
    noise = np.random.default_rng(0).integers(0, 300, 500)
    assert "".join(streamed(tokenizer, [*noise, *letter])).encode().endswith(b"a")


def test_a_saved_tokenizer_opens_as_it_was(tokenizer, tmp_path):
    tokenizer.save(tmp_path)
    for name in (tmp_path, tmp_path / "tokenizer.json"):
        again = open_tokenizer(str(name))
        assert (again.fingerprint, again.end_of_text) == (tokenizer.fingerprint, tokenizer.end_of_text)
        assert again.encode(TEXT).tolist() == tokenizer.encode(TEXT).tolist()


def test_the_saved_byte_tokenizer_gives_bytes_in_the_library_too():
    pytest.importorskip("tokenizers")
    text = TEXT + "".join(map(chr, range(0x800)))
    assert JsonTokenizer(ByteTokenizer.definition()).encode(text).tolist() == list(text.encode())


def test_the_end_of_text_is_the_declared_one_or_a_usual_one():
    settings = [{}, {"eos_token": "<stop>"}, {"eos_token": {"content": "<stop>"}}]
    usual, declared, nested = (JsonTokenizer(byte_level(), TokenizerFiles(each)) for each in settings)
    assert (usual.end_of_text, declared.end_of_text, nested.end_of_text, usual.vocab_size) == (257, 258, 258, 259)
    assert usual.encode("th<|endoftext|>").tolist() == [256, 257]
    other = JsonTokenizer(sentence_piece())
    assert len({each.fingerprint for each in (usual, declared, nested, other, ByteTokenizer())}) == 4


def test_a_file_cannot_make_us_cut_pad_or_randomise_the_text(tmp_path):
    definition = byte_level()
    definition["model"]["dropout"] = 0.9
    definition["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    definition["padding"] = {"strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    (tmp_path / "mine.json").write_text(json.dumps(definition), "utf-8-sig")
    assert open_tokenizer(str(tmp_path / "mine.json")).encode("th" * 20).tolist() == [256] * 20


def test_only_other_tokenizers_than_bytes_need_the_library(tmp_path, monkeypatch):
    (tmp_path / "mine.json").write_text(json.dumps(byte_level()))
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    ByteTokenizer().save(tmp_path)
    assert open_tokenizer(str(tmp_path)).fingerprint == open_tokenizer("bytes").fingerprint
    assert_refused(lambda: open_tokenizer(str(tmp_path / "mine.json")), "mine.json", "pip install")


def test_what_is_no_tokenizer_is_named(tmp_path):
    assert_refused(lambda: open_tokenizer("byte"), "'byte'")
    assert_refused(lambda: open_tokenizer(str(tmp_path)), str(tmp_path), "tokenizer.json")
    for content in ("", "{}", '{"model": 1}', '{"model": {"type": "BPE", "vocab": {"a": 0}, "merges": ["b c"]}}'):
        (tmp_path / "tokenizer.json").write_text(content)
        assert_refused(lambda: open_tokenizer(str(tmp_path)), "tokenizer.json")


def test_gpt2_from_the_hub_is_a_tokenizer_but_no_mamba():
    tokenizer = gpt2()
    assert (tokenizer.vocab_size, tokenizer.end_of_text) == (50257, 50256)
    assert tokenizer.encode("Hello world").tolist() == [15496, 995]
    assert_refused(lambda: Checkpoint(GPT2), "config.json")


def test_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    assert_refused(lambda: open_tokenizer(tmp_path), "tokenizer.json", "git lfs pull")
    assert_refused(lambda: open_tokenizer(3), "'tokenizer' must be a path")


@pytest.mark.parametrize("prompt", ["Say 漢字漢", "a 🐍🐍🐍", "é漢🐍", "漢", "a", "broken \ufffd"])
@pytest.mark.parametrize("sequel", [" a", "字 a"])
def test_a_decoder_gives_just_what_follows_the_prompt(tokenizer, prompt, sequel):
    ids, start = tokenizer.encode(prompt + sequel).tolist(), len(tokenizer.encode(prompt))
    assert "".join(map(tokenizer.decoder(ids[:start]), [*ids[start:], None])) == sequel


@pytest.mark.parametrize("definition", [byte_level, sentence_piece])
def test_a_long_run_of_broken_text_takes_linear_work_and_loses_nothing(definition, monkeypatch):
    tokenizer, lengths, text = JsonTokenizer(definition()), [], "\ufffd" * 1000 + "漢 a"
    decode = tokenizer._decode
    monkeypatch.setattr(tokenizer, "_decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    assert "".join(streamed(tokenizer, tokenizer.encode(text))) == text
    assert sum(lengths) < 20_000


def test_a_decoder_finishes_a_character_that_the_prompt_began(tokenizer):
    ids = tokenizer.encode("漢字漢字🐍").tolist()
    assert "".join(map(tokenizer.decoder(ids[:-1]), [ids[-1], None])) == "🐍"


@pytest.mark.parametrize("alphabet", [["th", "a", " ", "\n", "the ", "<|endoftext|>"], "漢字🐍", "0123456789", "a"])
def test_a_long_text_is_encoded_in_pieces_with_the_ids_of_the_whole(tokenizer, alphabet, monkeypatch):
    text = "".join(np.random.default_rng(0).choice(list(alphabet), 20_000))
    [whole], lengths, encode_batch = tokenizer.encode_batch([text]), [0], tokenizer.encode_batch
    monkeypatch.setattr("mamba_rt.checkpoint.tokenizer.PIECE", 1024)
    monkeypatch.setattr(tokenizer, "encode_batch", lambda texts: lengths.extend(map(len, texts)) or encode_batch(texts))
    np.testing.assert_array_equal(tokenizer.encode(text), whole)
    assert max(lengths) < 5000


def test_generated_text_starts_after_a_prompt_that_ends_in_bytes():
    tokenizer, prompt = JsonTokenizer(sentence_piece()), "a 漢字漢"
    request = Request(tokenizer.encode(prompt), SamplingParams(max_new_tokens=4), seed=0)
    ids = tokenizer.encode(prompt + "字 a").tolist()[-4:]
    assert OutputStream(0, request, tokenizer).take(ids, [0.0] * 4).text == "字 a"
