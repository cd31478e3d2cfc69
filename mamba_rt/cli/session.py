"""What `infer.py` does with a language model: continuing prompts, chatting and scoring."""

import argparse
import dataclasses
import functools
import json
import math
import secrets
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from mamba_rt.api.model import Model, load, progress_bar
from mamba_rt.cli import prompts
from mamba_rt.cli.terminal import say, write
from mamba_rt.data.formats import Completion, Conversation, Document, Ready
from mamba_rt.data.listing import some_of
from mamba_rt.data.marking import Marker
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.output import Output
from mamba_rt.engine.request import Request, SamplingParams
from mamba_rt.engine.runner import PrefillSequence
from mamba_rt.engine.state import SequenceState, State
from mamba_rt.utils.errors import MambaError

LONG_READ = 20_000  # tokens that get a progress bar
ESCAPES = {ord(each): repr(each)[1:-1] for each in "\\\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"}  # all that may end a line

Result = dict[str, Any]  # of one prompt, as it is written in JSON


def load_model(options: argparse.Namespace) -> Model:
    given = options.model, options.device, options.dtype, options.tokenizer, options.a_activation
    return load(*given, gemm=options.gemm, quantize=options.quantize, bos=not options.no_bos, adapter=options.adapter)


class Session:
    """A loaded model, and what the command does with it."""

    def __init__(self, options: argparse.Namespace, sampling: SamplingParams) -> None:
        state = None if options.state is None else State.load(options.state)
        self.options, self.meter = options, Meter()
        self.model = load_model(options)
        self.inference, self.tokenizer = self.model._inference, self.model._inference.tokenizer
        self.system = [] if options.system is None else [{"role": "system", "content": options.system}]
        if options.chat:
            self.tokenizer.files.chat_template().source()  # refuses a model that has none
        self.memory: SequenceState | None = self.inference.memories(state, 1)[0]
        stop_ids = () if options.ignore_eos else tuple(self.model.stop_ids)
        seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
        # Lines of a file that bring no seed each draw their own, so that equal prompts get different texts.
        shared = options.prompts is None and options.score is None and sampling.temperature
        self.sampling = dataclasses.replace(sampling, stop_ids=stop_ids, seed=seed if shared else sampling.seed)
        self.about = f"{self.inference.ops.description}, {self.inference.ops.matrix_dtype}" + (
            f", seed {seed}" if shared else ""
        )

    def continue_text(self, text: str) -> None:
        request = self.inference.request(self._prompt_of({"prompt": text}), "the prompt", self.sampling, self.memory)
        echo = self.options.prompt is not None and not self.options.no_echo and not self.options.chat
        ids = self._reply(request, text if echo else "")["ids"]
        if self.options.save_state is not None:
            self._remember(request, ids)
        self._report()

    def converse(self) -> None:
        """A turn is a line as typed, without its line end; an empty one stands for a line end."""
        for line in _typed_lines("Type some text for the model to continue."):
            try:
                request = self.inference.request(line or "\n", "the line", self.sampling, self.memory)
            except MambaError as error:
                say(f"error: {error}")
                continue
            self._remember(request, self._reply(request, "", interruptible=sys.stdin.isatty())["ids"])
        self._report()

    def chat(self) -> None:
        """Each turn reads the whole conversation again, since a template may rewrite earlier turns."""
        messages = list(self.system)
        for line in filter(str.strip, _typed_lines("Type a message.")):
            messages.append({"role": "user", "content": line})
            request = self.inference.request(self._prompt_of({"messages": messages}), "the chat", self.sampling, None)
            reply = self._reply(request, "", interruptible=sys.stdin.isatty())
            messages.append({"role": "assistant", "content": reply["text"]})
        self._report()

    def _prompt_of(self, record: dict[str, Any]) -> Any:
        """Text or ids. A conversation comes as ids, which get no BOS: its template spells out any."""
        prompt, messages = record.get("prompt"), record.get("messages")
        if self.options.chat and isinstance(prompt, str):
            messages = [*self.system, {"role": "user", "content": prompt}]
        elif prompt is not None:
            return prompt
        return self.tokenizer.encode(self.tokenizer.files.chat_template().render(messages, record.get("tools")))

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
                result |= {key: record[key] for key in ("id", "prompt", "messages") if key in record}
                sampling = prompts.sampling_of(record, self.sampling)
                ignored |= dict.fromkeys(key for key in record if key not in prompts.KEYS)
                requests.append(self.inference.request(self._prompt_of(record), "the prompt", sampling, self.memory))
                result |= _empty_result(requests[-1])
                open_results.append(result)
            except MambaError as error:
                _fail(result, error)
        if ignored:
            say(f"note: ignored fields that are not settings: {some_of(list(ignored))}")

        written = _write_finished(results, 0, as_json)
        for piece in self._stream(requests):
            if piece.error:
                _fail(open_results[piece.request_id], piece.error)
            else:
                _extend(open_results[piece.request_id], piece)
            written = _write_finished(results, written, as_json)
        _write_finished(results, written, as_json)
        self._report()
        if failed := sum("error" in result for result in results):
            raise MambaError(f"{failed} of {sum(not line.is_blank for line in lines)} prompts failed")

    def score(self, documents: list[Document]) -> None:
        windows, masks, size = [], [], 0
        for document in documents:
            ids, scored, scored_bytes = self._to_score(document)
            size += scored_bytes
            length = self.options.window or len(ids) or 1
            for first in range(0, len(ids) - 1, length):
                windows.append(ids[first : first + length + 1])
                masks.append(scored[first + 1 : first + length + 1])
        if (count := sum(int(mask.sum()) for mask in masks)) < 1 or size < 1:
            raise MambaError(f"{self.options.score!r} has only one token, and so nothing to predict")
        total = sum(map(len, masks))
        with progress_bar(total, total >= LONG_READ) as bar:
            self.meter.on_read = bar.update
            scores = self.inference.score(windows, [self.memory] * len(windows), self.meter)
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

    def _to_score(self, document: Document) -> tuple[np.ndarray, np.ndarray, int]:
        """A document's ids, whether each counts, and the bytes that those stand for.

        The first token is scored after a BOS or else an end-of-text. If the model has neither, it is only read.
        """
        ids, scored, size = self._encoded(document)
        if not len(ids):
            return ids, scored, 0
        ids = self.inference.ids(ids, repr(self.options.score))
        is_complete = self.memory or isinstance(document, Conversation | Ready)
        if opening := [] if is_complete else self._opening(int(ids[0])):
            return np.concatenate([opening, ids], dtype=np.int32), np.append(False, scored), size
        if scored[0]:
            size -= len(self.tokenizer.decoder()(int(ids[0])).encode()) or 1
        return ids, scored, size

    def _encoded(self, document: Document) -> tuple[np.ndarray, np.ndarray, int]:
        if isinstance(document, Ready):
            return *document, len(self.model.decode(document.ids[document.scored]).encode())
        marked = self._marker.mark(Completion("", document) if isinstance(document, str) else document)
        [(ids, scored)] = self._marker.encode([marked._replace(ends=False)])
        return ids, scored, sum(len(marked.text[start:end].encode()) for start, end in marked.spans)

    @functools.cached_property
    def _marker(self) -> Marker:
        return Marker(self.tokenizer)

    def _opening(self, first: int) -> list[int]:
        if (bos := self.inference.bos) is None:
            return self.model.stop_ids[:1]
        return [] if first == bos else [bos]

    def _reply(self, request: Request, opening: str, interruptible: bool = False) -> Result:
        """Writes what follows one prompt, and returns it."""
        result = _empty_result(request)
        try:
            for piece in self._stream([request]):
                if piece.error:
                    raise MambaError(piece.error)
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
        return result

    def _stream(self, requests: list[Request]) -> Iterator[Output]:
        lengths = [len(request.prompt) - 1 for request in requests if request.sampling.max_new_tokens]
        with progress_bar(sum(lengths), max(lengths, default=0) >= LONG_READ) as bar:
            self.meter.on_read = bar.update
            for piece in self.inference.stream(requests, [True] * len(requests), self.options.batch_size, self.meter):
                if bar.n == bar.total:
                    bar.close()
                yield piece

    def _remember(self, request: Request, ids: list[int]) -> None:
        """Reads the turn again, since a GPU's slot may have run on past a stop."""
        turn = PrefillSequence(np.concatenate([request.prompt, np.array(ids, np.int32)]), self.memory)
        with progress_bar(len(turn.ids), len(turn.ids) >= LONG_READ) as bar:
            self.meter.on_read = bar.update
            state = self.inference.read([turn], self.meter)
        (self.memory,) = self.inference.memories(state, 1)
        if self.options.save_state is not None:
            state.save(self.options.save_state)

    def _report(self) -> None:
        meter = self.meter
        counts = ("prefill", meter.read_tokens, meter.read_seconds), ("decode", meter.new_tokens, meter.new_seconds)
        speeds = [f"{name}: {count:,} tokens at {count / time:,.0f} tokens/s" for name, count, time in counts if count]
        say("; ".join([self.about, *speeds]))


def _typed_lines(invitation: str) -> Iterator[str]:
    """The lines of standard input, without their line ends. One that is not text is reported and skipped."""
    typing = sys.stdin.isatty()
    if typing:
        say(f"{invitation} Ctrl-C ends the model's turn, and Ctrl-D the session.")
    while True:
        if typing:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.buffer.readline().decode("utf-8-sig", "surrogateescape")):
            return
        try:
            yield prompts.checked(line.rstrip("\r\n"), "the line")
        except MambaError as error:
            say(f"error: {error}")


def _empty_result(request: Request) -> Result:
    how = request.sampling
    seed = {"seed": request.seed} if how.temperature else {}
    return {"text": "", "ids": [], **({"logprobs": []} if how.logprobs else {}), **seed, "finish": None}


def _fail(result: Result, cause: object) -> None:
    for key in result.keys() - {"line", "id", "prompt", "messages"}:
        del result[key]
    result["error"] = str(cause)
    say(f"error: line {result['line']}: {cause}")


def _extend(result: Result, piece: Output) -> None:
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
