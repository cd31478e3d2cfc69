"""A server's queue, the clients that leave or lag, and how it starts and stops."""

import json
import random
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from backends import backend
from checkpoints import copy_of
from mamba_rt.api.model import Model, load
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from mamba_rt.cli import serve
from servers import openai, serving
from specimens import network

PATH = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 10**8}
PAIR = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1, 2], "ab"]}}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A Mamba-2 on bytes, with no template, no end-of-text token, and more ids than its tokenizer."""
    path = tmp_path_factory.mktemp("server") / "mamba2"
    Model(network("mamba2", "cpu-f32", vocab_size=260, n_layer=1), ByteTokenizer()).save(path)
    return path


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--max-sequences", 2, "--max-queue", 2, "--max-length", 10**9) as served:
        yield served


def test_a_model_with_no_template_and_no_end_completes_json_and_refuses_to_chat(server):
    (choice,) = server.complete(extra_body={"response_format": PAIR}).choices
    assert json.loads(choice.text) in ([1, 2], "ab") and choice.finish_reason == "stop"
    number = {"type": "json_schema", "json_schema": {"schema": {"type": "integer", "minimum": 0}}}
    (choice,) = server.complete(logit_bias={256: 100}, logprobs=0, extra_body={"response_format": number}).choices
    assert choice.logprobs.tokens == [str(json.loads(choice.text))] and choice.finish_reason == "stop"
    assert len(server.complete([271, 259], echo=True, logprobs=2, max_tokens=0).choices[0].logprobs.tokens) == 2
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        server.chat()


def test_a_full_queue_refuses_and_clients_that_leave_free_their_places(server):
    aborted = server.metrics()["aborted_total"]
    connections = [server.send(PATH, ENDLESS | {"stream": stream}) for stream in (True, False) * 2]
    server.wait_for(running=2, waiting=2)
    with pytest.raises(openai.RateLimitError, match="the queue is full"):
        server.complete()
    for each in connections:
        each.close()
    server.wait_for(running=0, waiting=0, aborted_total=aborted + 4)
    assert len(server.complete(n=4).choices) == 4


def test_a_client_that_does_not_read_holds_nobody_up_and_loses_nothing(server):
    finished = server.metrics()["finished_total"]
    large = {"prompt": "a" * 6000, "echo": True, "logprobs": 20, "max_tokens": 50, "n": 2, "stream": True}  # 8 MB
    stalled = server.send(PATH, large)
    server.wait_for(finished_total=finished + 2)
    assert server.complete().usage.completion_tokens == 16
    *events, done, _ = stalled.getresponse().read().split(b"\n\n")
    tokens = [json.loads(each.removeprefix(b"data: "))["choices"][0]["logprobs"]["tokens"] for each in events]
    assert (sum(map(len, tokens)), done) == (2 * 6050, b"data: [DONE]")


@pytest.mark.skipif(sys.platform != "linux", reason="only there do the metrics have the process's memory")
def test_memory_stays_flat_under_good_bad_and_abandoned_requests(folder):
    def visit(seed):
        choose = random.Random(seed)
        body = {"prompt": choose.randbytes(choose.randint(1, 100)).hex(), "max_tokens": 4, "stream": seed % 2 == 0}
        body["user"] = "u" * 50_000  # so that a request that is kept shows
        match choose.randrange(5):
            case 0:
                assert server.fetch(PATH, body | {"temperature": "hot"})[0] == 400
            case 1:
                connection = server.send(PATH, body | {"max_tokens": 10**5, "prompt": "a" * 20_000})
                if body["stream"]:
                    connection.getresponse()
                connection.close()
            case 2:
                server.send(PATH, b"{", **{"content-length": "99"}).close()
            case 3:
                assert server.fetch(PATH, body | {"response_format": PAIR})[0] == 200
            case _:
                assert server.fetch(PATH, body | {"n": 2, "logprobs": 2})[0] == 200

    with serving(folder, "--max-sequences", 4) as server, ThreadPoolExecutor(6) as pool:
        marks = []
        for seeds in (range(300), range(300, 900)):
            list(pool.map(visit, seeds))
            server.wait_for(running=0, waiting=0)
            marks.append(server.metrics())
        assert marks[1]["aborted_total"] > 50 and marks[1]["failed_total"] == 0
        assert marks[1]["process_resident_memory_bytes"] - marks[0]["process_resident_memory_bytes"] < 6 << 20


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_sigterm_finishes_what_is_running_or_waiting(folder, device):
    backend(f"{device}-f32")
    with serving(folder, "--max-sequences", 1, "--prefill-tokens", 64, "--speculate", 2, device=device) as server:
        streams = [server.complete(max_tokens=600, stream=True) for _ in range(2)]
        server.process.terminate()
        first, second = ([each.choices[0] for each in stream] for stream in streams)
        assert first[-1].finish_reason == second[-1].finish_reason == "length"
        assert "".join(each.text for each in first) == "".join(each.text for each in second)
        assert server.process.wait(60) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="it has neither SIGTERM nor such a limit")
def test_a_queue_longer_than_the_limit_on_open_files_fills_and_the_grace_period_ends_it(folder):
    script = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (32, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
from mamba_rt.cli.serve import main
main()"""
    flags = "--max-sequences", 1, "--max-length", 10**9, "--grace", 1
    with serving(folder, *flags, command=[sys.executable, "-c", script]) as server:
        connections = [server.send(PATH, ENDLESS | {"stream": index % 2 == 1}) for index in range(40)]
        server.wait_for(running=1, waiting=39)
        server.process.terminate()
        assert (server.process.communicate(timeout=60)[1], server.process.returncode) == ("", 0)
        for each in connections:
            assert b"the server is stopping" in each.getresponse().read()
            each.close()


def test_a_failed_engine_tells_its_clients_and_ends_the_process(folder):
    script = """
from mamba_rt import Engine, MambaError
from mamba_rt.cli.serve import main
def step(self): raise MambaError("the GPU has gone")
Engine.step = step
main()"""
    with serving(folder, command=[sys.executable, "-c", script]) as server:
        with pytest.raises(openai.APIError, match="the engine has failed"):
            list(server.complete(stream=True))
        assert (server.process.wait(60), server.process.stderr.read()) == (1, "error: the GPU has gone\n")


@pytest.mark.parametrize(
    ("case", "changes", "length"),
    [
        ("llama", {}, 256),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2}, "rope_scaling": None}, 512),
        ("nemotron-h", {}, None),  # which has no positions
    ],
)
def test_rotary_positions_limit_the_length_to_the_checkpoints(tmp_path, case, changes, length):
    assert serve._trained_length(load(copy_of(f"hybrids/{case}", tmp_path, **changes), "cpu")) == length


def test_a_bad_start_is_one_line(folder, monkeypatch):
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, message in [
            (["--port", str(taken.getsockname()[1])], "cannot listen on port"),
            (["--port", "70000"], "'--port' must be from 0 to 65535"),
            (["--max-body", "1e308"], "'--max-body' must be above 0, and up to 1024"),
            (["--api-key", ""], "not empty"),
            (["--speculate", "8"], "'--speculate' must be from 0 to 7"),
            (["--port", "0", "--device", "cpu", "--memory", "1e-9"], "one sequence needs"),
        ]:
            with pytest.raises(SystemExit, match=message):
                serve.main([str(folder), *flags])
