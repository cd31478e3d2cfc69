"""Hub names, through the real client and a small Hub on this machine's loopback."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from checkpoints import GOLDEN, assert_refused, assert_same_weights, copy_of, opened, weights_in
from mamba_rt import Model
from mamba_rt.checkpoint import Checkpoint
from mamba_rt.checkpoint.hub import open_folder
from mamba_rt.checkpoint.tokenizer import ByteTokenizer
from specimens import network

constants = pytest.importorskip("huggingface_hub.constants")
OLD, NEW = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    """Serves the folders `root/owner/name/commit`."""

    def do_GET(self):
        hub = self.server
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/revision/([^?]+).*", self.path)
        if not (request := listing or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path)):
            return self.reply(404)
        commit = hub.refs.get(request[2], request[2])
        if not (folder := hub.root / request[1] / commit).is_dir():
            return self.reply(404)
        if listing:
            siblings = [{"rfilename": path.name} for path in folder.iterdir()]
            return self.reply(200, json.dumps({"id": request[1], "sha": commit, "siblings": siblings}).encode())
        if hub.gated:
            return self.reply(403, **{"X-Error-Code": "GatedRepo"})
        data = (folder / request[3]).read_bytes()
        return self.reply(200, data, **{"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.refs, server.gated = tmp_path / "served", {"main": OLD, "v1": OLD}, False
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def go_offline(monkeypatch):
    def no_answer(*_, **__):
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", no_answer)


def two_commits(hub):
    for commit in (OLD, NEW):
        (hub.root / "owner/name" / commit).mkdir(parents=True)
        for name in ("config.json", "weights"):
            (hub.root / "owner/name" / commit / name).write_text(commit)


def test_only_what_is_read_is_fetched_and_it_then_loads_offline(hub, monkeypatch):
    served = copy_of("mamba2-hf", hub.root / "owner/name" / OLD)
    ByteTokenizer().save(served)
    needed = {path.name for path in served.iterdir()}
    for name in ("README.md", "consolidated.safetensors", "pytorch_model.bin"):
        (served / name).write_text("not needed")
    Checkpoint("owner/name")
    assert {path.name for path in Path("cache").glob("*/snapshots/*/*")} == needed

    go_offline(monkeypatch)
    assert isinstance(Checkpoint("owner/name").own_tokenizer(), ByteTokenizer)
    assert_same_weights(weights_in(opened("owner/name")), weights_in(opened(served)))
    assert_refused(lambda: Checkpoint("owner/other"), "owner/other", "no answer")


def test_all_files_come_from_one_commit_though_the_branch_moves(hub):
    two_commits(hub)
    folder = open_folder("owner/name")
    assert folder("config.json").read_text() == OLD
    hub.refs["main"] = NEW
    assert folder("weights").read_text() == OLD


def test_a_revision_chooses_the_commit_online_and_offline(hub, monkeypatch):
    two_commits(hub)
    hub.refs["main"] = NEW
    wanted = {"owner/name": NEW, "owner/name@v1": OLD, f"owner/name@{OLD}": OLD}
    assert {name: open_folder(name)("config.json").read_text() for name in wanted} == wanted
    assert_refused(lambda: open_folder("owner/name@v9"), "no such repository or revision")
    go_offline(monkeypatch)
    assert {name: open_folder(name)("config.json").read_text() for name in wanted} == wanted


def test_a_gated_repository_says_to_log_in(hub):
    two_commits(hub)
    hub.gated = True
    assert_refused(lambda: Checkpoint("owner/name"), "gated", "hf auth login")


def test_official_checkpoints_default_to_the_tokenizer_that_they_were_trained_with(tmp_path, hub):
    assert Checkpoint(GOLDEN / "mamba2-official").tokenizer() is None
    Model(network("mamba2", "cpu-f32", vocab_size=50277)).save(tmp_path / "official")
    source = Checkpoint(tmp_path / "official")
    assert source.own_tokenizer() is None
    assert_refused(source.tokenizer, "EleutherAI/gpt-neox-20b", "--tokenizer")

    (served := hub.root / "EleutherAI/gpt-neox-20b" / OLD).mkdir(parents=True)
    ByteTokenizer().save(served)
    assert isinstance(source.tokenizer(), ByteTokenizer)
