"""Calls of tools, and other replies that a model with random weights would never write."""

import json

import pytest

pytest.importorskip("llguidance")
pytest.importorskip("tokenizers")

import mamba_rt
from chat_models import HELLO, chat_model, sentence_piece
from mamba_rt import SamplingParams
from mamba_rt.checkpoint.tokenizer import ByteTokenizer, JsonTokenizer
from mamba_rt.engine.output import Output
from mamba_rt.server.grammar import Vocabulary
from mamba_rt.server.orders import Limits, Order, OrderReader, Prompt
from mamba_rt.server.replies import CompletionReply
from mamba_rt.server.tools import CLOSE, OPEN, CallReader, Tools


def call(arguments, name="f"):
    return f"{OPEN}\n{json.dumps({'name': name, 'arguments': arguments})}\n{CLOSE}"


@pytest.mark.parametrize(
    ("reply", "text", "arguments"),
    [
        ("a < b <tool \n", None, []),
        (f"Let me see.\n{call({'a': 1})}\n{call({})}\n", "Let me see.", [{"a": 1}, {}]),
        (call({"a": CLOSE + OPEN}), "", [{"a": CLOSE + OPEN}]),
        (call({"a": "é"}).removesuffix(CLOSE), "", [{"a": "é"}]),
        (call({}, name="unknown"), None, []),
        (f"Well {call({'a': 1})[:30]}", None, []),
    ],
)
def test_text_and_calls_come_apart_alike_in_any_pieces(reply, text, arguments):
    for size in (1, 3, len(reply)):
        reader = CallReader(["f"])
        parts = [reader.read(reply[at : at + size], at + size >= len(reply)) for at in range(0, len(reply), size)]
        assert "".join(each[0] for each in parts) == (reply if text is None else text)
        assert [json.loads(found["function"]["arguments"]) for each in parts for found in each[1]] == arguments


@pytest.mark.parametrize("tags", ["bytes", "special", "added"])
def test_what_a_grammar_for_calls_allows(tags):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": tags == "special"}
    names = ["<end>"] if tags == "bytes" else ["<end>", OPEN, CLOSE]
    added = [{"id": 256 + index, "content": text, **flags} for index, text in enumerate(names)]
    tokenizer = JsonTokenizer(ByteTokenizer.definition() | {"added_tokens": added})
    vocabulary = Vocabulary(tokenizer, 259, [256])
    parameters = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
    good = call({"a": 1})
    replies = {"text": "a < b", "json": "[1]", "one": good, "two": f"{good}\n{good}", "both": f"So:\n{good}"}
    replies |= {"wrong": call({"a": "1"}), "unknown": call({"a": 1}, "g")}

    def allowed(schema=None, **options):
        grammar = vocabulary.grammar(schema, Tools([], {"f": parameters}, are_enforced=True, **options))
        ids = {name: tokenizer.encode(text + "<end>").tolist() for name, text in replies.items()}
        return {name for name in ids if grammar.copy()._matcher.validate_tokens(ids[name]) == len(ids[name])}

    assert allowed(required=True) == {"one", "two"}
    assert allowed(required=True, parallel=False) == {"one"}
    assert allowed() == {"text", "json", "one", "two", "both"}
    assert allowed({"type": "array"}) == {"json", "one", "two"}


def test_offsets_follow_the_text_of_a_tokenizer_that_adds_a_space():
    tokenizer = JsonTokenizer(sentence_piece())
    ids = tokenizer.encode("a é a")
    order = Order([Prompt(ids, "a é a")], SamplingParams(1, logprobs=True, prompt_logprobs=True), 1, False, False)
    output = Output(0, ids[:1].tolist(), " a", [0.0], None, "length", len(ids), 0, prompt_logprobs=[0.0] * 4)
    (choice,) = CompletionReply(order, "m", Vocabulary(tokenizer, 259, [])).whole({0: [output]})["choices"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a é a a", [0, 1, 2, 2, 3, 5])


def test_a_template_that_knows_tools_gets_them_and_earlier_calls_as_objects(tmp_path):
    folder = chat_model(tmp_path / "model")
    template = "{{ tools[0].function.name }} {{ messages[1].tool_calls[0].function.arguments.a }} {{ mood }}"
    (folder / "chat_template.jinja").write_text(template)
    model = mamba_rt.load(folder, "cpu")
    earlier = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 7}'}}]}
    body = {"messages": [*HELLO, earlier], "tools": [{"function": {"name": "f"}}], "parallel_tool_calls": False}
    body["chat_template_kwargs"] = {"mood": "calm"}
    order = OrderReader(model, "m", Limits(99, 9, 1, 999)).chat(json.dumps(body).encode())
    assert (model.decode(order.prompts[0].ids), order.params.stop, order.grammar) == ("f 7 calm", (CLOSE,), None)
