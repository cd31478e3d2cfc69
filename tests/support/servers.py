"""Runs `mamba-serve` as a process of its own, on a free port of the loopback address."""

import contextlib
import http.client
import json
import os
import subprocess
import sys
import time
import warnings
from urllib.parse import urlsplit

import pytest

openai = pytest.importorskip("openai")
parser = pytest.importorskip("prometheus_client.parser")
pytest.importorskip("llguidance")

COMMAND = [sys.executable, "-c", "from mamba_rt.cli.entry import serve; serve()"]
KEY = "a-key"


def environment():
    return {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "MAMBA_RT_API_KEY": KEY}


class Served:
    def __init__(self, process, url):
        self.process, self.address = process, urlsplit(url)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, timeout=120, http_client=direct)

    def chat(self, text="Hello", **fields):
        usual = {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": 12, "seed": 1}
        return self.client.chat.completions.create(**usual | fields)

    def complete(self, prompt="Hello", **fields):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # of the whole endpoint
            return self.client.completions.create(**{"model": "m", "prompt": prompt, "seed": 1} | fields)

    def send(self, path, body=None, key=KEY, **options):
        """An open connection on which the request has been sent."""
        connection = http.client.HTTPConnection(self.address.hostname, self.address.port, timeout=120)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        headers = {"authorization": f"Bearer {key}"} if key else {}
        connection.request("GET" if body is None else "POST", path, data, headers | options)
        return connection

    def fetch(self, *arguments, **options):
        with contextlib.closing(self.send(*arguments, **options)) as connection:
            response = connection.getresponse()
            return response.status, response.read()

    def metrics(self):
        families = parser.text_string_to_metric_families(self.fetch("/metrics", key=None)[1].decode())
        return {sample.name.removeprefix("mamba_"): sample.value for each in families for sample in each.samples}

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while not wanted.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.02)


@contextlib.contextmanager
def serving(model, *flags, device="cpu", command=COMMAND):
    """At the end, the server must stop cleanly, and must have logged nothing."""
    arguments = [*command, str(model), "--port", "0", "--name", "m", "--device", device, *map(str, flags)]
    with subprocess.Popen(arguments, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            said = [""]
            while not said[-1].startswith("serving "):
                said.append(process.stderr.readline())
                assert said[-1], "".join(said)
            served = Served(process, said[-1].split()[-1])
            with served.client:
                yield served
            if process.returncode is None:
                process.terminate()
                assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()
