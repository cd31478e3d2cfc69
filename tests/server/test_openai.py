"""What the official client gets from a real server."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mamba_rt
from chat_models import BOS, END_OF_TURN, HELLO, HELLO_TEXT, chat_model
from mamba_rt.checkpoint import Checkpoint
from servers import openai, serving

jsonschema = pytest.importorskip("jsonschema")

CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/name"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "days"],
    "additionalProperties": False,
    "$defs": {"name": {"type": "string", "maxLength": 8}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The forecast", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema, "strict": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("server") / "llama")


@pytest.fixture(scope="module")
def model(folder):
    return mamba_rt.load(folder, "cpu")


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-sequences", 4, "--max-length", 2048, "--max-body", 0.1, "--max-tokens", 30) as served:
        yield served


def test_a_chat_is_the_librarys_whole_or_streamed(server, model):
    ours = {"top_k": 9, "min_p": 0.01, "repetition_penalty": 1.2}
    theirs = {"temperature": 3, "top_p": 0.9, "presence_penalty": 0.5, "frequency_penalty": 1, "logit_bias": {97: 2}}
    expected = model.chat([HELLO] * 2, 12, seed=[1, 2], **ours, **theirs)
    fields = {"n": 2, "extra_body": ours, **theirs}
    whole = server.chat(**fields)
    assert [each.message.content for each in whole.choices] == expected and len(set(expected)) == 2
    assert [(each.index, each.message.role) for each in whole.choices] == [(0, "assistant"), (1, "assistant")]
    prompt_tokens = len(model.encode(HELLO_TEXT))
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (prompt_tokens, prompt_tokens + 24)

    *chunks, last = server.chat(**fields, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for index in range(2):
        own = [each.choices[0] for each in chunks if each.choices[0].index == index]
        assert "".join(each.delta.content for each in own) == expected[index] and own[0].delta.role == "assistant"
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + ["length"]


def test_what_real_clients_send_is_taken(server):
    plain = server.chat(messages=[{"role": "system", "content": "Hi"}, *HELLO])
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts, "name": "Ann"}]
    harmless = {"user": "ann", "store": False, "metadata": {"a": "b"}, "prompt_cache_key": "k", "tools": []}
    nulls = dict.fromkeys(["max_tokens", "stop", "n", "logit_bias", "audio"])
    found = server.chat(messages=messages, max_completion_tokens=12, extra_body={"top_k": -1}, **harmless, **nulls)
    assert found.choices == plain.choices
    assert server.chat(seed=-1).choices == server.chat(seed=2**64 - 1).choices
    assert server.chat(top_p=0, temperature=5).choices == server.chat(temperature=0).choices
    assert server.chat(max_tokens=None).usage.completion_tokens == 30
    assert [each.id for each in server.client.models.list()] == [server.client.models.retrieve("m").id] == ["m"]


def test_a_reply_ends_at_a_stop_string_or_at_the_end_of_the_turn(server):
    text = server.chat().choices[0].message.content
    cut = text[: text.index(text[5:7])]
    assert [(each.message.content, each.finish_reason) for each in server.chat(stop=text[5:7]).choices] == [
        (cut, "stop")
    ]
    assert "".join(each.choices[0].delta.content for each in server.chat(stop=[text[5:7]], stream=True)) == cut
    ending = {"logit_bias": {END_OF_TURN: 100}, "max_tokens": 2}
    assert [(each.text, each.finish_reason) for each in server.complete(**ending).choices] == [("", "stop")]
    assert server.complete(**ending, extra_body={"ignore_eos": True}).choices[0].text == "<end><end>"


def test_completions_take_texts_and_ids_alone_or_in_lists(server, model):
    expected = model.generate(["Hello", "Hello", "Bye", "Bye"], 16, 3, seed=[1, 2, 1, 2], stop_ids=model.stop_ids)
    ids = [model.encode(each, bos=True) for each in ("Hello", "Bye")]
    for prompt in (["Hello", "Bye"], ids):
        assert [each.text for each in server.complete(prompt, n=2, best_of=2, temperature=3).choices] == expected
    assert "".join(each.choices[0].text for each in server.complete(ids[0], temperature=3, stream=True)) == expected[0]
    assert server.complete(echo=True, temperature=3).choices[0].text == "Hello" + expected[0]


def test_log_probabilities_are_the_models(server, model):
    (echoed,) = server.complete("Hé!", echo=True, logprobs=2, max_tokens=3).choices
    ids, found = model.encode(echoed.text, bos=True), echoed.logprobs
    np.testing.assert_allclose(found.token_logprobs, model.score([ids])[0], atol=1e-3)
    assert found.tokens == ["H", "bytes:\\xc3", "bytes:\\xa9", *echoed.text[2:]]
    assert found.text_offset == [0, 1, 1, 2, 3, 4, 5] and {len(each) for each in found.top_logprobs} <= {2, 3}
    (scored,) = server.complete(ids, echo=True, logprobs=0, max_tokens=0).choices
    assert (scored.text, scored.logprobs.tokens[0]) == ("<s>" + echoed.text, "<s>") and ids[0] == BOS
    assert scored.logprobs.token_logprobs == [
        None,
        *map(lambda each: pytest.approx(each, abs=1e-3), found.token_logprobs),
    ]

    (choice,) = server.chat(logprobs=True, top_logprobs=3, temperature=0).choices
    entries = choice.logprobs.content
    assert bytes(byte for each in entries for byte in each.bytes).decode() == choice.message.content
    expected = model.score([model.encode(HELLO_TEXT + choice.message.content)])[0][-12:]
    np.testing.assert_allclose([each.logprob for each in entries], expected, atol=1e-3)
    assert all(len(each.top_logprobs) == 3 and each.top_logprobs[0].token == each.token for each in entries)
    chunks = server.chat(logprobs=True, top_logprobs=3, temperature=0, stream=True)
    assert [each for chunk in chunks for each in chunk.choices[0].logprobs.content] == entries


def test_a_next_turn_is_cached_and_the_metrics_count_it(server):
    before, opening = server.metrics(), [{"role": "user", "content": "A long question. " * 9}]
    first = server.chat(messages=opening)
    second = server.chat(messages=[*opening, first.choices[0].message, *HELLO])
    assert [each.usage.prompt_tokens_details.cached_tokens for each in (first, second)] == [0, 128]
    after = server.metrics()
    counts = {"cache_hits_total": 1, "new_tokens_total": 24, "time_to_first_token_seconds_count": 2, "waiting": 0}
    assert {name: after[name] - before[name] for name in counts} == counts and after["tokens_per_second"] > 0


def test_load_changes_no_answer(server):
    def answer(seed):
        return server.chat("Hello " * seed, seed=seed, temperature=3).choices

    with ThreadPoolExecutor(12) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))


def test_random_weights_write_json_that_fits_the_schema(server):
    for choice in server.chat(response_format=json_format(CITY), n=6, max_tokens=200, temperature=9).choices:
        jsonschema.validate(json.loads(choice.message.content), CITY)
        assert choice.finish_reason == "stop"
    closing = {ord("}"): 100}
    assert server.chat(response_format={"type": "json_object"}, logit_bias=closing).choices[0].message.content == "{}"


def test_a_required_or_named_tool_is_called_by_its_schema(server):
    fields = {"tools": TOOLS, "max_tokens": 200, "temperature": 9}
    names = set()
    for choice in server.chat(**fields, tool_choice="required", parallel_tool_calls=False, n=6).choices:
        (call,) = choice.message.tool_calls
        names.add(call.function.name)
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(
            json.loads(call.function.arguments), CITY if call.function.name == "weather" else {"const": {}}
        )
    assert names == {"weather", "time"}

    fields["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    whole = server.chat(**fields).choices[0].message
    with server.client.chat.completions.stream(model="m", messages=HELLO, seed=1, **fields) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert (streamed.function.name, streamed.function.arguments) == ("weather", whole.tool_calls[0].function.arguments)

    result = {"role": "tool", "tool_call_id": whole.tool_calls[0].id, "content": "Sun"}
    sizes = []
    for choice in ("auto", "none"):
        reply = server.chat(messages=[*HELLO, whole, result], tools=TOOLS, tool_choice=choice)
        assert reply.choices[0].message.content and not reply.choices[0].message.tool_calls
        sizes.append(reply.usage.prompt_tokens)
    assert sizes[0] > sizes[1] + len(json.dumps(CITY))  # the model was told of the tools


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": "Hello"}, "'messages' must be a list"),
        ({"messages": [{"role": "robot", "content": ""}]}, "'messages[0].role' must be one of"),
        (user(None), "'messages[0].content' is missing"),
        (user([{"type": "image_url", "image_url": {"url": "a.png"}}]), "'messages[0].content[0].type' must be"),
        (user("\ud800"), "not valid Unicode"),
        (user("a" * 3000), "exceed the maximum context length of 2,048"),
        ({"max_tokens": 2048}, "exceed the maximum context length"),
        ({"max_tokens": 0}, "'max_tokens' must be from 1"),
        ({"temperature": -1}, "'temperature' must be at least 0"),
        ({"temperature": float("nan")}, "'temperature' must be a number"),
        ({"n": 129}, "may be up to 128"),
        ({"stream": "yes"}, "must be true or false"),
        ({"stop": [""]}, "not empty"),
        ({"stop": ["a"] * 17}, "up to 16 items"),
        ({"stop": "a" * 257}, "up to 256 characters"),
        ({"logit_bias": {"999": 1}, "stream": True}, "outside the vocabulary"),
        ({"top_logprobs": 2}, "needs 'logprobs'"),
        ({"logprobs": True, "top_logprobs": 21}, "from 0 to 20"),
        ({"logprobs": True, "top_logprobs": 20, "n": 128, "max_tokens": 999}, "up to 2,000,000 log-probabilities"),
        ({"prompt": "a" * 999, "echo": True, "logprobs": 20, "n": 128}, "up to 2,000,000 log-probabilities"),
        ({"temprature": 1}, "'temprature' is not supported"),
        ({"store": True}, "'store' is not supported"),
        ({"\ud800": 1}, "is not supported"),
        ({"stream_options": {"more": 1}}, "'stream_options.more' is not supported"),
        ({"response_format": {"type": "xml"}}, "must be one of"),
        ({"response_format": json_format({"type": "cat"})}, "cannot be enforced"),
        ({"response_format": json_format({"type": "array", "uniqueItems": True})}, "uniqueItems"),
        ({"response_format": json_format({"uniqueItems": True, "x-guidance": {"lenient": True}})}, "uniqueItems"),
        ({"response_format": json_format({"type": "integer", "minimum": 2, "maximum": 1})}, "cannot be enforced"),
        ({"tool_choice": "required"}, "there are no 'tools'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among the 'tools'"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "integer"}}}]}, "must describe an object"),
        ({"chat_template_kwargs": {"add_generation_prompt": False}}, "'add_generation_prompt' cannot be set"),
        ({"tools": TOOLS * 2}, "an earlier tool"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "1 to 64 letters"),
        ({"prompt": ["a", []]}, "must not be empty"),
        ({"prompt": [1, "a"]}, "must be text or a list of token ids"),
        ({"prompt": [1, 999]}, "outside the vocabulary"),
        ({"prompt": {"a": 1}}, "must be text or a list of token ids"),
        ({"prompt": "a", "best_of": 2}, "'best_of' is not supported"),
        ({"prompt": "a", "suffix": "b"}, "'suffix' is not supported"),
    ],
)
def test_a_bad_field_is_refused_by_name(server, fields, message):
    path, usual = ("completions", {}) if "prompt" in fields else ("chat/completions", {"messages": HELLO})
    status, body = server.fetch(f"/v1/{path}", usual | fields)
    error = json.loads(body)["error"]
    assert status == 400 and message in error["message"] and error.keys() == {"message", "type", "param", "code"}


def test_each_kind_of_refusal_has_its_status(server):
    path = "/v1/chat/completions"
    for expected, arguments in [
        *((400, [path, body]) for body in (b"", b"{", b"[]", b"\xff", b'{"messages":' + b"[" * 50_000)),
        *((401, [each, None, key]) for each in ("/v1/models", "/v1/other") for key in (None, "wrong", "é")),
        (404, [path, {"model": "other", "messages": HELLO}]),
        (404, ["/v1/models/other"]),
        (404, ["/v1/embeddings", {}]),
        (405, [path]),
        (413, [path, b" " * 110_000]),
        (413, [path, iter([b" " * 110_000])]),  # in chunks, with no length
    ]:
        status, body = server.fetch(*arguments)
        assert status == expected and json.loads(body)["error"]["message"]
    assert server.fetch("/health", key=None) == (200, b'{"status":"ok"}')


def test_a_schema_cannot_have_a_file_or_an_address_opened(server, tmp_path):
    (tmp_path / "schema.json").write_text('{"const": 1}')
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in ((tmp_path / "schema.json").as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/"):
            with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
                server.chat(response_format=json_format({"$ref": target}))
        assert not select.select([listener], [], [], 0)[0]


def test_smollm2_answers_in_words_in_json_and_with_a_tool():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        Checkpoint(name)
    except mamba_rt.MambaError as error:
        if "Hub gave" in str(error):
            pytest.skip(str(error))
        raise
    with serving(name, "--speculate", 4, "--memory", 1) as server:
        assert server.client.models.retrieve("m").max_model_len == 8192
        question, fields = "What is the capital of France?", {"temperature": 0, "max_tokens": 50}
        (words,) = server.chat(question, **fields).choices
        assert "Paris" in words.message.content and words.finish_reason == "stop"
        shaped = server.chat(question, response_format=json_format(CITY), **fields).choices[0].message
        assert json.loads(shaped.content)["city"] == "Paris"
        named = {"type": "function", "function": {"name": "weather"}}
        called = server.chat("The weather in Rome?", tools=TOOLS[:1], tool_choice=named, **fields).choices[0].message
        assert json.loads(called.tool_calls[0].function.arguments)["city"] == "Rome"
