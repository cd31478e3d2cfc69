"""Chat templates: where they lie, and what a template cannot do. tests/peers compares the text with transformers'."""

import json

import pytest

from chat_models import HELLO
from checkpoints import assert_refused
from mamba_rt.checkpoint.chat_template import ChatTemplate
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, open_tokenizer

pytest.importorskip("jinja2")

NAMED = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]


@pytest.mark.parametrize(
    ("declared", "files", "expected"),
    [
        ("plain", {}, ["plain", "plain"]),
        (NAMED, {}, ["plain", "tools"]),
        ("overruled", {"chat_template.jinja": "\ufeffplain\r\n"}, ["plain", "plain"]),
        (
            None,
            {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"},
            ["plain", "tools"],
        ),
    ],
)
def test_a_template_is_found_wherever_it_lies_and_is_saved(tmp_path, declared, files, expected):
    for folder in ("additional_chat_templates", "saved"):
        (tmp_path / folder).mkdir()
    ByteTokenizer().save(tmp_path)
    for name, text in (files | {"tokenizer_config.json": json.dumps({"chat_template": declared})}).items():
        (tmp_path / name).write_bytes(text.encode())
    open_tokenizer(tmp_path).save(tmp_path / "saved")
    for folder in (tmp_path, tmp_path / "saved"):
        template = open_tokenizer(folder).files.chat_template()
        assert [template.render(HELLO), template.render(HELLO, tools=[{}])] == expected


@pytest.mark.parametrize(
    ("source", "word"),
    [
        ("{{ raise_exception('no\\nsystem role') }}", "no system role"),
        ("\n{% if %}", "line 2"),
        ("{{ 1 / 0 }}", "division"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{% set r = range(9999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}", "steps"),
        ("{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "characters"),
        ("{% for _ in range(999) %}{{ 'a' * 999 }}{% endfor %}", "characters"),
        ("{{ 'a' * 10 ** 12 }}", "characters"),
        ("{{ 9 ** 999999999 }}", "bits"),
    ],
)
def test_a_template_that_fails_or_runs_away_is_stopped(monkeypatch, source, word):
    monkeypatch.setattr("mamba_rt.checkpoint.sandbox.MAX_STEPS", 2000)
    monkeypatch.setattr("mamba_rt.checkpoint.sandbox.MAX_LENGTH", 100_000)
    assert_refused(lambda: ChatTemplate({"default": source}, {}).render(HELLO), "chat template", word)


@pytest.mark.parametrize(
    ("messages", "word"),
    [
        ([], "at least one"),
        ("Hello", "list"),
        (["Hello"], "message 0"),
        ([*HELLO, {"role": "user"}], "message 1"),
        ([HELLO[0] | {"extra": object()}], "JSON"),
    ],
)
def test_a_bad_conversation_is_named(messages, word):
    assert_refused(lambda: ChatTemplate({"default": ""}, {}).render(messages), word)


def test_a_message_stays_text():
    template = ChatTemplate({"default": "{{ messages[-1].content }}."}, {})
    messages = [{"role": "user", "content": "{{ 1 + 1 }} <b>"}]
    assert (template.render(messages), template.render_unfinished(messages)) == ("{{ 1 + 1 }} <b>.", "{{ 1 + 1 }} <b>")
