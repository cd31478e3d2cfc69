"""Serve a model through OpenAI's HTTP API. docs/server.md describes it."""

import argparse
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Sequence
from typing import Annotated

from mamba_rt.api.engine import Drafts, Engine
from mamba_rt.api.model import Model, load
from mamba_rt.cli import plain_errors
from mamba_rt.cli.infer import Parser, add_model_flags
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.cli.session import load_model
from mamba_rt.cli.terminal import say
from mamba_rt.engine.budget import PassTokens
from mamba_rt.engine.inference import BATCH_SIZE
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.resources import import_extra
from mamba_rt.utils.schema import Count, Natural, Positive, Rule
from mamba_rt.utils.version import __version__

USUAL_LENGTH = 131072  # unless the engine's own limit is lower
USUAL_DRAFTS = 4
SPARE_FILES = 1024
KINDS = {
    "host": Annotated[str, Rule("a name or an address", bool)],
    "port": Annotated[int, Rule("from 0 to 65535", lambda port: 0 <= port < 65536)],
    "grace": Count,
    "max_length": Count | None,
    "max_tokens": Count,
    "max_queue": Natural,
    "max_body": Annotated[float, Rule("above 0, and up to 1024", lambda size: 0 < size <= 1024)],
    "max_sequences": Count,
    "memory": Positive | None,
    "cached_prefixes": Natural,
    "prefill_tokens": PassTokens | None,
    "speculate": Drafts | None,
}


def parser() -> Parser:
    made = Parser(description=__doc__, allow_abbrev=False)
    made.add_argument("model", help="a model folder, or its name on the Hugging Face Hub")
    made.add_argument("--version", action="version", version=f"mamba-rt {__version__}")

    flag = made.add_argument_group("the server").add_argument
    flag("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1, this machine alone)")
    flag("--port", default=8000, metavar="N", help="0 takes a free one (default: 8000)")
    flag("--name", help="what clients call the model (default: as it is given here)")
    flag("--api-key", metavar="KEY", help="require this key on /v1 (default: $MAMBA_RT_API_KEY, if it is set)")
    flag("--grace", default=120, metavar="SECONDS", help="how long SIGTERM waits for running requests (default: 120)")

    flag = made.add_argument_group("limits").add_argument
    flag("--max-length", metavar="N", help=f"of a prompt and its reply (default: the model's, up to {USUAL_LENGTH})")
    flag("--max-tokens", default=4096, metavar="N", help="of a chat's reply, unless its request says (default: 4096)")
    flag("--max-queue", default=1024, metavar="N", help="sequences that may wait for their turn (default: 1024)")
    flag("--max-body", default=4, metavar="MIB", help="the size of a request (default: 4)")

    flag = made.add_argument_group("the engine").add_argument
    flag("--max-sequences", default=BATCH_SIZE, metavar="N", help=f"that run at a time (default: {BATCH_SIZE})")
    flag("--memory", metavar="GIB", help="for states and pages (default: up to 90%% of a GPU's, and 4 on the CPU)")
    flag("--cached-prefixes", default=16, metavar="N", help="snapshots in the prefix cache (default: 16)")
    flag("--prefill-tokens", metavar="N", help="prompt tokens to read between decode steps")
    flag("--speculate", metavar="N", help="draft up to N tokens ahead, from n-grams of the context or with --draft")
    flag("--draft", metavar="MODEL", help=f"a small model that drafts, by default {USUAL_DRAFTS} tokens")
    add_model_flags(made)
    return made


def main(argv: Sequence[str] | None = None) -> None:
    options = parser().parse_args(argv)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # the server raises it again once its requests have ended
    keep_freed_memory()
    with plain_errors():
        _check(options)
        for module in ("llguidance", "prometheus_client", "starlette", "uvicorn"):
            import_extra(module, "serve", "the server")
        from mamba_rt.server.app import Server
        from mamba_rt.server.orders import Limits

        listener = _listen(options.host, options.port)
        model, name = load_model(options), options.name or options.model
        _ = model._inference.tokenizer  # refuses a model that has none
        engine = Engine(
            model,
            options.max_sequences,
            memory=options.memory,
            max_length=options.max_length,
            cached_prefixes=options.cached_prefixes,
            prefill_tokens=options.prefill_tokens,
            speculate=options.speculate,
            draft=load(options.draft, options.device, options.dtype, gemm=options.gemm) if options.draft else None,
        )
        length = options.max_length or min(engine.max_length, _trained_length(model) or USUAL_LENGTH, USUAL_LENGTH)
        sequences = engine.max_sequences + options.max_queue
        limits = Limits(length, options.max_tokens, sequences, int(options.max_body * 2**20))
        _allow_connections(sequences)
        server = Server(model, engine, name, limits, options.api_key, options.grace)
        say(f"{model._ops.description}: {engine.max_sequences} sequences at a time, of up to {length:,} tokens")
        say(f"serving {name} at {_url(listener)}/v1")
        server.run(listener)


def _check(options: argparse.Namespace) -> None:
    """Refuses bad options before the model loads."""
    for key, kind in KINDS.items():
        setattr(options, key, schema.convert(kind, getattr(options, key), "--" + key.replace("_", "-")))
    if options.speculate is None:
        options.speculate = USUAL_DRAFTS if options.draft else 0
    if options.api_key is None:
        options.api_key = os.environ.get("MAMBA_RT_API_KEY")
    if (key := options.api_key) is not None and not (key.isascii() and key.isprintable() and key.split() == [key]):
        raise MambaError("the API key must be ASCII with no spaces, and not empty")


def _trained_length(model: Model) -> int | None:
    """What the checkpoint says, if it has rotary positions: past that, they make its text fall apart."""
    attention = model._network.config.attention
    stated = model._source.inherited.transformers_keys.get("max_position_embeddings") if model._source else None
    if not (attention.rotary_emb_dim and isinstance(stated, int) and stated > 1):
        return None
    return int(stated * attention.rotary_factor) if attention.rotary_scaling == "linear" else stated


def _listen(host: str, port: int) -> socket.socket:
    """This comes before the model loads, so that a port in use is told at once."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # the latter for a name that cannot be encoded
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise MambaError(f"cannot listen on port {port} of {host}: {cause}") from None


def _allow_connections(sequences: int) -> None:
    """The usual limit of 1,024 open files would be reached before the queue is full."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = 2 * sequences + SPARE_FILES
        if 0 <= soft < wanted:  # a negative limit is none
            with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its hard limit
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard) if hard >= 0 else wanted, hard))


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


if __name__ == "__main__":
    main()
