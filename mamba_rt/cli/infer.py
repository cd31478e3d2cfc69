"""Generate text, score a file or predict from a table. Results go to standard output, and all else to stderr."""

import argparse
import dataclasses
import io
import json
import math
import os
import secrets
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from mamba_rt.api.arguments import KINDS
from mamba_rt.api.model import Model, load, progress_bar
from mamba_rt.cli import plain_errors, predict, prompts
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.cli.terminal import say, write
from mamba_rt.data.listing import some_of
from mamba_rt.data.sources import TextChunk
from mamba_rt.engine.engine import BATCH_SIZE
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.output import NOT_FINITE, Piece
from mamba_rt.engine.request import Request, SamplingParams
from mamba_rt.engine.runner import PrefillSequence
from mamba_rt.engine.state import SequenceState, State
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.version import __version__

LONG_READ = 20_000  # tokens that get a progress bar
ESCAPES = {ord(each): repr(each)[1:-1] for each in "\\\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}  # all that may end a line

Result = dict[str, Any]  # of one prompt, as it is written in JSON


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {message} (see --help)\n")


def parser() -> Parser:
    made = Parser(description=__doc__, allow_abbrev=False)
    made.add_argument("model", help="a model folder, or its name on the Hugging Face Hub")
    made.add_argument("--version", action="version", version=f"mamba-rt {__version__}")

    add = made.add_argument_group("what to do (by default, continue standard input)").add_mutually_exclusive_group()
    add.add_argument("--prompt", metavar="TEXT", help="continue this text")
    add.add_argument("--prompts", metavar="FILE", help="continue each line or record; - is standard input")
    add.add_argument("--interactive", action="store_true", help="take turns; the model remembers them all")
    add.add_argument("--score", metavar="FILE", help="print a text's loss, perplexity and bits per byte")
    add.add_argument("--predict", metavar="FILE", help="write CSV with a forecast or the other predictions for a table")
    add.add_argument("--save-model", metavar="FOLDER", help="save the model as loaded, such as with --quantize")

    flag = made.add_argument_group("sampling").add_argument
    flag("--max-tokens", default=200, metavar="N", help="new tokens for each prompt (default: 200)")
    flag("--temperature", default=1.0, metavar="T", help="0 is greedy (default: 1)")
    flag("--top-k", default=0, metavar="K", help="draw from the K likeliest tokens")
    flag("--top-p", default=1.0, metavar="P", help="draw from the likeliest tokens that add up to P")
    flag("--min-p", default=0.0, metavar="P", help="draw from tokens at least P times as likely as the best")
    flag("--repetition-penalty", default=1.0, metavar="R", help="above 1, lowers tokens that the text already has")
    flag("--seed", metavar="N", help="the same seed gives the same text (default: a random one)")
    flag("--stop", action="append", default=[], metavar="TEXT", help="end before this text; may be repeated")
    flag("--ignore-eos", action="store_true", help="go on past the model's end-of-text token")

    flag = made.add_argument_group("input and output").add_argument
    flag("--json", action="store_true", help="write a line of JSON for each result")
    flag("--logprobs", action="store_true", help="--json, with each new token's log-probability")
    flag("--no-echo", action="store_true", help="do not write --prompt ahead of what follows it")
    flag("--state", metavar="FILE", help="start from a saved state")
    flag("--save-state", metavar="FILE", help="save the state after the prompt and what follows it")
    flag("--window", metavar="N", help="with --score, start afresh every N tokens")

    flag = made.add_argument_group("with --predict").add_argument
    flag("--plot", metavar="FILE", help="also draw the predictions, as .png, .svg or .pdf")
    flag("--time-format", metavar="FORMAT", help="how the table spells its times, such as %%d/%%m/%%Y")
    flag("--decimal", choices=["point", "comma"], help="the table's decimal mark")

    flag = made.add_argument_group("the model").add_argument
    flag("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    flag("--dtype", default="auto", help="auto (bf16 on a GPU, f32 on the CPU), f32, tf32, bf16, f16 or f64")
    flag("--gemm", default="deterministic", help="on a GPU: deterministic (the default), cublas or cublas-pedantic")
    flag("--quantize", metavar="FORMAT", help="round the projections to int8, fp8 or int4 while loading")
    flag("--tokenizer", metavar="NAME", help="in place of the model's own: bytes, a file, a folder or a Hub name")
    flag("--a-activation", metavar="NAME", help="heavy_tail or softplus, for a Mamba-3 checkpoint that does not say")
    flag("--batch-size", default=BATCH_SIZE, metavar="N", help=f"prompts decoded at a time (default: {BATCH_SIZE})")
    return made


def main(argv: Sequence[str] | None = None) -> None:
    options = parser().parse_args(argv)
    if sys.stdout is None:
        sys.exit("error: standard output is closed")
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())  # a closed one reads as empty
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")
    keep_freed_memory()
    with plain_errors():
        sampling = _checked(options)
        if options.predict is not None:
            predict.run(options)
        elif options.save_model is not None:
            _load(options).save(options.save_model)
        elif options.score is not None:
            documents = prompts.read_documents(options.score)
            Session(options, sampling).score(documents)
        elif options.prompts is not None:
            lines, is_json = prompts.read_lines(options.prompts)
            Session(options, sampling).continue_lines(lines, is_json)
        elif options.interactive or (options.prompt is None and sys.stdin.isatty()):
            Session(options, sampling).converse()
        else:
            text = prompts.read_text("-") if options.prompt is None else _typed(options.prompt)
            if not prompts.checked(text, "the prompt"):
                raise MambaError("the prompt is empty")
            Session(options, sampling).continue_text(text)


def _checked(options: argparse.Namespace) -> SamplingParams:
    """Refuses bad options before the model loads."""
    options.batch_size = schema.convert(schema.Count, options.batch_size, "--batch-size")
    options.window = schema.convert(schema.Count | None, options.window, "--window")
    options.json |= options.logprobs
    options.stop = [_typed(stop) for stop in options.stop]
    predict.check_options(options)
    if options.window and options.score is None:
        raise MambaError("--window goes with --score")
    if options.save_model is not None and (not options.save_model or _same_folder(options.model, options.save_model)):
        raise MambaError("--save-model must name a folder other than the model's own, whose weights would be lost")
    if options.save_state is not None:
        if options.prompts is not None or options.score is not None or options.save_model is not None:
            raise MambaError("--save-state goes with one prompt or with --interactive")
        if os.path.isdir(options.save_state) or not os.path.isdir(os.path.dirname(options.save_state) or "."):
            raise MambaError(f"--save-state must name a file in a folder that exists, not {options.save_state!r}")
    flags = {prompts.SETTINGS[key]: key for key in prompts.SETTINGS if key in options}
    return SamplingParams(
        **{
            name: schema.convert(KINDS[name], getattr(options, key), "--" + key.replace("_", "-"))
            for name, key in flags.items()
        }
    )


def _same_folder(a: str, b: str) -> bool:
    return os.path.realpath(os.path.expanduser(a)) == os.path.realpath(os.path.expanduser(b))


def _load(options: argparse.Namespace) -> Model:
    given = options.model, options.device, options.dtype, options.tokenizer, options.a_activation
    return load(*given, gemm=options.gemm, quantize=options.quantize)


class Session:
    """A loaded model, and what the command does with it."""

    def __init__(self, options: argparse.Namespace, sampling: SamplingParams) -> None:
        state = None if options.state is None else State.load(options.state)
        self.options, self.meter = options, Meter()
        self.model = _load(options)
        self.engine, self.tokenizer = self.model._engine, self.model._engine.tokenizer
        self.memory: SequenceState | None = self.engine.memories(state, 1)[0]
        stop_ids = () if options.ignore_eos else tuple(self.model.stop_ids)
        seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
        # Lines of a file that bring no seed each draw their own, so that equal prompts get different texts.
        shared = options.prompts is None and options.score is None and sampling.temperature
        self.sampling = dataclasses.replace(sampling, stop_ids=stop_ids, seed=seed if shared else sampling.seed)
        self.about = f"{self.engine.ops.description}, {self.engine.ops.dtype}" + (f", seed {seed}" if shared else "")

    def continue_text(self, text: str) -> None:
        request = self.engine.request(text, "the prompt", self.sampling, self.memory)
        echo = self.options.prompt is not None and not self.options.no_echo
        ids = self._reply(request, text if echo else "")
        if self.options.save_state is not None:
            self._remember(request, ids)
        self._report()

    def converse(self) -> None:
        """A turn is a line as typed, without its line end; an empty one stands for a line end."""
        typing = sys.stdin.isatty()
        if typing:
            say("Type some text for the model to continue. Ctrl-C ends its turn, and Ctrl-D the session.")
        while True:
            if typing:
                print("> ", end="", file=sys.stderr, flush=True)
            if not (line := sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")):
                break
            try:
                text = prompts.checked(line.rstrip("\r\n") or "\n", "the line")
                request = self.engine.request(text, "the line", self.sampling, self.memory)
            except MambaError as error:
                say(f"error: {error}")
                continue
            self._remember(request, self._reply(request, "", interruptible=typing))
        self._report()

    def continue_lines(self, lines: list[prompts.Line], is_json: bool) -> None:
        """Writes results in the order of the lines, each as soon as those before it are done."""
        as_json = is_json or self.options.json
        results: list[Result] = []
        requests, open_results = [], []
        ignored: dict[str, None] = {}
        for line in lines:
            result: Result = {"line": line.number}
            results.append(result)
            if line.is_blank:
                continue
            try:
                record = line.record(is_json)
                result |= {key: record[key] for key in ("id", "prompt") if key in record}
                sampling = prompts.sampling_of(record, self.sampling)
                ignored |= dict.fromkeys(key for key in record if key not in prompts.KEYS)
                requests.append(self.engine.request(record["prompt"], "the prompt", sampling, self.memory))
                result |= _empty_result(requests[-1])
                open_results.append(result)
            except MambaError as error:
                _fail(result, error)
        if ignored:
            say(f"note: ignored fields that are not settings: {some_of(list(ignored))}")

        written = _write_finished(results, 0, as_json)
        for result, piece in self._stream_what_fits(list(zip(requests, open_results, strict=True))):
            _extend(result, piece)
            written = _write_finished(results, written, as_json)
        _write_finished(results, written, as_json)
        self._report()
        if failed := sum("error" in result for result in results):
            raise MambaError(f"{failed} of {sum(not line.is_blank for line in lines)} prompts failed")

    def _stream_what_fits(self, jobs: list[tuple[Request, Result]]) -> Iterator[tuple[Result, Piece]]:
        """Attention's memory is reserved before the first token. If that fails, the longest requests fail alone."""
        while True:
            try:
                for piece in self._stream([request for request, _ in jobs]):
                    yield jobs[piece.index][1], piece
                return
            except (MambaError, MemoryError) as error:
                ends = [request.end for request, _ in jobs]
                has_begun = any(result["ids"] for _, result in jobs)
                if has_begun or str(error) == NOT_FINITE or max(ends) <= 2 * min(ends):
                    raise
                for request, result in jobs:
                    if request.end == max(ends):
                        _fail(result, f"there is no memory for its {request.end:,} tokens")
                jobs = [(request, result) for request, result in jobs if "error" not in result]

    def score(self, documents: list[list[TextChunk]]) -> None:
        windows, masks, size = [], [], 0
        for document in documents:
            ids, scored, scored_bytes = self._to_score(document)
            size += scored_bytes
            length = self.options.window or len(ids)
            for first in range(0, len(ids) - 1, length):
                windows.append(ids[first : first + length + 1])
                masks.append(scored[first + 1 : first + length + 1])
        if (count := sum(int(mask.sum()) for mask in masks)) < 1 or size < 1:
            raise MambaError(f"{self.options.score!r} has only one token, and so nothing to predict")
        total = sum(map(len, masks))
        with progress_bar(total, total >= LONG_READ) as bar:
            self.meter.on_read = bar.update
            scores = self.engine.score(windows, [self.memory] * len(windows), self.meter)
        nats = -sum(
            float(each.logprobs.sum(dtype=np.float64, where=mask)) for each, mask in zip(scores, masks, strict=True)
        )
        perplexity = math.exp(min(nats / count, 700))
        figures = {"loss": nats / count, "perplexity": perplexity, "bits_per_byte": nats / size / math.log(2)}
        if self.options.json:
            write(json.dumps({"tokens": count, "bytes": size, **figures}) + "\n")
        else:
            write(f"tokens: {count}\nbytes: {size}\n")
            write("".join(f"{name.replace('_', ' ')}: {value:.4f}\n" for name, value in figures.items()))
        self._report()

    def _to_score(self, document: list[TextChunk]) -> tuple[np.ndarray, np.ndarray, int]:
        """A document's ids, whether each counts, and the bytes that those stand for.

        The first token is scored after an end-of-text, if the model has one, and is otherwise only read.
        """
        parts = [self.engine.ids(chunk.text, repr(self.options.score)) for chunk in document]
        scored = np.repeat([chunk.scored for chunk in document], [len(part) for part in parts])
        size = sum(len(chunk.text.encode()) for chunk in document if chunk.scored)
        if opening := [] if self.memory else self.model.stop_ids[:1]:
            return np.concatenate([opening, *parts], dtype=np.int32), np.append(False, scored), size
        if scored[0]:
            size -= len(self.tokenizer.decoder()(int(parts[0][0])).encode()) or 1
        return np.concatenate(parts), scored, size

    def _reply(self, request: Request, opening: str, interruptible: bool = False) -> list[int]:
        """Writes what follows one prompt, and returns its ids."""
        result = _empty_result(request)
        try:
            for piece in self._stream([request]):
                _extend(result, piece)
                if not self.options.json:
                    write(opening + (piece.text or ""))
                    opening = ""
        except KeyboardInterrupt:
            if not interruptible:
                raise
        finally:
            if result["ids"] or result["finish"]:
                write(_json_line(result) if self.options.json else "\n")
        return result["ids"]

    def _stream(self, requests: list[Request]) -> Iterator[Piece]:
        lengths = [len(request.prompt) - 1 for request in requests if request.sampling.max_new_tokens]
        with progress_bar(sum(lengths), max(lengths, default=0) >= LONG_READ) as bar:
            self.meter.on_read = bar.update
            for piece in self.engine.stream(requests, [True] * len(requests), self.options.batch_size, self.meter):
                if bar.n == bar.total:
                    bar.close()
                yield piece

    def _remember(self, request: Request, ids: list[int]) -> None:
        """Reads the turn again, since a GPU's slot may have run on past a stop."""
        turn = PrefillSequence(np.concatenate([request.prompt, np.array(ids, np.int32)]), self.memory)
        with progress_bar(len(turn.ids), len(turn.ids) >= LONG_READ) as bar:
            self.meter.on_read = bar.update
            state = self.engine.read([turn], self.meter)
        (self.memory,) = self.engine.memories(state, 1)
        if self.options.save_state is not None:
            state.save(self.options.save_state)

    def _report(self) -> None:
        meter = self.meter
        counts = ("prefill", meter.read_tokens, meter.read_seconds), ("decode", meter.new_tokens, meter.new_seconds)
        speeds = [f"{name}: {count:,} tokens at {count / time:,.0f} tokens/s" for name, count, time in counts if count]
        say("; ".join([self.about, *speeds]))


def _empty_result(request: Request) -> Result:
    how = request.sampling
    seed = {"seed": request.seed} if how.temperature else {}
    return {"text": "", "ids": [], **({"logprobs": []} if how.logprobs else {}), **seed, "finish": None}


def _fail(result: Result, cause: object) -> None:
    for key in result.keys() - {"line", "id", "prompt"}:
        del result[key]
    result["error"] = str(cause)
    say(f"error: line {result['line']}: {cause}")


def _extend(result: Result, piece: Piece) -> None:
    result["text"] += piece.text
    result["ids"] += piece.ids
    result["finish"] = piece.finish
    if piece.logprobs:
        result["logprobs"] += piece.logprobs


def _write_finished(results: list[Result], first: int, as_json: bool) -> int:
    """Writes from `first` up to a result that is still open, and returns its index."""
    while first < len(results) and (result := results[first]).get("finish", "never started"):
        if not as_json:  # one line out for each line in
            write(result.get("text", "").translate(ESCAPES) + "\n")
        elif result.keys() != {"line"}:
            write(_json_line(result))
        first += 1
    return first


def _json_line(result: Result) -> str:
    return json.dumps(result, default=str) + "\n"


def _typed(argument: str) -> str:
    """In an ASCII locale, Python hands over an argument's UTF-8 as escapes."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")
