"""One small hybrid with experts goes through the whole product. Each test takes up what the fixtures before it made."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest

import runs
from backends import assert_close, backend
from mamba_rt import Backbone, MambaError, State, Trainer, load
from servers import serving

MODEL = """
extends: tiny.yaml
model:
  d_model: 64
  n_layer: 2
  layers: [mamba2+moe, attention+moe]
  mamba2: {d_state: 16, headdim: 16}
  attention: {num_heads: 4, num_heads_kv: 2, qkv_proj_bias: false, out_proj_bias: false}
  moe: {experts: 4, top_k: 2, width: 64, shared_width: 64}
optim: {method: muon, decay_steps: 0}
train: {balance_loss: 0.01}
"""
SYSTEM = {"role": "system", "content": "Whatever you are asked, answer with one word, and say it again and again."}
REPLY = "yes yes yes yes yes yes"


def question(number):
    return [SYSTEM, {"role": "user", "content": f"Is it {number}?"}]


@pytest.fixture(scope="module", params=["cpu", "cuda"])
def device(request, tmp_path_factory):
    """Also moves into a folder for that device's files."""
    backend(f"{request.param}-f32")
    with pytest.MonkeyPatch.context() as monkeypatch:
        runs.move_in(tmp_path_factory.mktemp(request.param), monkeypatch)
        Path("hybrid.yaml").write_text(MODEL)
        yield request.param


@pytest.fixture(scope="module")
def base(device):
    runs.train(f"device={device} out=whole", "hybrid.yaml")
    load("whole", device, "auto").save("base", "transformers")
    return "base"


@pytest.fixture(scope="module")
def tuned(device, base):
    chats = [{"messages": [*question(n), {"role": "assistant", "content": REPLY}]} for n in range(40)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    data = "data.path=chats.jsonl data.chat_template=plain added_tokens=[<end>] train.seq_len=192 train.epochs=8"
    learned = "finetune.unfreeze=[backbone.embedding.weight] optim.lr=2e-2"
    runs.train(f"device={device} init={base} {data} {learned} out=tuned", "sft")
    return "tuned"


@pytest.fixture(scope="module")
def quantised(device, tuned):
    load(f"{tuned}/adapter", device, quantize="int8").save("int8")
    return "int8"


def test_muon_stops_and_resumes(device, base):
    runs.train(f"device={device} out=parts train.steps=3", "hybrid.yaml")
    runs.train(f"device={device} out=parts --resume", "hybrid.yaml")
    for pattern in ("model.safetensors", "checkpoints/*/training.npz"):
        assert max(Path("parts").glob(pattern)).read_bytes() == max(Path("whole").glob(pattern)).read_bytes()


def test_transformers_and_peft_compute_the_tuned_model(device, base, tuned):
    torch, transformers, peft = map(pytest.importorskip, ["torch", "transformers", "peft"])
    model = load(tuned, device)
    opened = functools.partial(transformers.AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    ids = np.array([model.encode(REPLY * 3)])
    below = opened(base)
    below.resize_token_embeddings(model.vocab_size, mean_resizing=False)
    for theirs in (opened(tuned), peft.PeftModel.from_pretrained(below, f"{tuned}/adapter")):
        with torch.no_grad():
            assert_close(theirs.eval()(torch.tensor(ids)).logits.numpy(), model.forward(ids)[0], "cpu-f32")


def test_the_quantised_model_is_served_with_the_prefix_cache_and_speculation(device, quantised):
    questions = [question(50), question(51)]
    expected = load(quantised, device, "auto").chat(questions, max_new_tokens=40, temperature=0)
    assert "yes yes" in expected[0]
    with serving(quantised, "--speculate", 3, "--max-sequences", 2, "--max-length", 256, device=device) as server:
        replies = [server.chat(messages=each, max_tokens=40, temperature=0) for each in questions]
        assert server.metrics()["accepted_tokens_total"] > 0
    assert [each.choices[0].message.content for each in replies] == expected
    assert [each.usage.prompt_tokens_details.cached_tokens for each in replies] == [0, 64]


def test_a_state_goes_on_on_another_backend(device, quantised):
    first, second = load(quantised, device), load(quantised, "numpy")
    ids = first.encode(SYSTEM["content"] + REPLY)
    first.read([ids[:70]]).save("state")
    assert_close(second.score([ids[70:]], State.load("state"))[0], first.score([ids])[0][70:], "cpu-f32")


def test_an_adapter_that_learned_over_quantised_weights_loads_over_them(device, base):
    trainer = Trainer(base, device, "f32", finetune={"lora_rank": 2, "quantize": "int4"})
    trainer.backward([REPLY], [1])
    trainer.update(0.1)
    trainer.save_adapter("over-int4")
    assert_close(load("over-int4", device, quantize="int4").score([REPLY])[0], trainer.logprobs([REPLY])[0], "cpu-f32")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("init=base finetune.lora_rank=2 optim.method=muon", "'optim.method=muon' is for"),
        ("init=base train.carry_state=true", "'attention' layers do not have"),
        ("init=int8", "set 'finetune.lora_rank'"),
        ("init=base head.task=regression data.path=numbers.npz", "holds a language model"),
    ],
)
def test_features_that_do_not_combine_are_refused_before_the_start(device, quantised, keys, message):
    np.savez("numbers.npz", x=np.ones((4, 16, 1)), y=np.ones((4, 16, 1)))
    assert message in runs.refusal(f"device={device} out=refused {keys}")
    assert not Path("refused").exists()


def test_a_model_of_numbers_is_no_language_model(tmp_path):
    Backbone({"d_model": 16, "n_layer": 1, "layers": "mamba1"}, device="cpu").save(tmp_path / "backbone.safetensors")
    with pytest.raises(MambaError, match="reads numbers and not text"):
        load(tmp_path, "cpu")
