"""A published checkpoint, and chat templates, against transformers."""

import numpy as np
import pytest

import mamba_rt
from chat_models import HELLO, chat_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATIONS = [
    [{"role": "user", "content": "What is the capital of France?"}],
    [
        {"role": "system", "content": "Answer briefly."},
        {"role": "user", "content": "Hi!"},
        {"role": "assistant", "content": "Hello."},
        {"role": "user", "content": "Write a poem about naïve cafés."},
    ],
]
CONVENTIONS = """{{ bos_token }}{{ eos_token }}{{ strftime_now('%%') }} {{ documents }} {{ thinking }}
  {% for tool in tools or [] %}
    {{ tool | tojson }} {{ tool | tojson(indent=1) }}
  {% endfor %}
{% set seen = namespace(count=0) %}
{% for message in messages if message.role != 'tool' %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ loop.index }}/{{ loop.length }} {{ message.content | trim }}{% endgeneration %}
    {% set seen.count = seen.count + 2 * 1 %}
    {% if loop.index == 3 %}{% break %}{% endif %}
{% endfor %}
{{ seen.count }} {{ add_generation_prompt }}
"""


def test_smollm2_has_transformers_logits_and_replies():
    try:
        ours = mamba_rt.load(SMOL, "cpu")
    except mamba_rt.MambaError as error:
        if "Hub gave" in str(error):
            pytest.skip(str(error))
        raise
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    replies, ended = ours.chat(CONVERSATIONS, max_new_tokens=20, temperature=0), []
    for conversation, reply in zip(CONVERSATIONS, replies, strict=True):
        inputs = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_tensors="pt")
        with torch.no_grad():
            ids = theirs.generate(**inputs, max_new_tokens=20, do_sample=False)
            expected = theirs(ids).logits.numpy()
        logits, _ = ours.forward(ids.numpy())
        assert np.abs(logits - expected).max() <= 1e-4 * np.abs(expected).max()
        new = ids[0, inputs["input_ids"].shape[1] :].tolist()
        ended.append(new[-1] in ours.stop_ids)
        assert ours.encode(reply) == (new[:-1] if ended[-1] else new)
    assert ended == [True, False]


def test_a_saved_folder_gives_transformers_our_bos_and_our_chats(tmp_path):
    (chat_model(tmp_path / "in") / "chat_template.jinja").write_text(CONVENTIONS)
    model = mamba_rt.load(tmp_path / "in", "cpu")
    model.save(tmp_path / "out", "transformers")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert theirs.encode("Hello") == model.encode("Hello", bos=True) != model.encode("Hello")
    template = model._inference.tokenizer.files.chat_template()
    for messages, tools in (HELLO, None), (CONVERSATIONS[1], [{"name": "<é>", "about": "'&'"}]):
        expected = theirs.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False, thinking=1)
        assert template.render(messages, tools, {"thinking": 1}) == expected
