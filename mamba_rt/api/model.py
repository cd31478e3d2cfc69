"""The public face of a model: NumPy arrays, lists and text in, the same out. docs/api.md describes it."""

import contextlib
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from tqdm import tqdm

from mamba_rt import checkpoint
from mamba_rt.api import arguments
from mamba_rt.api.turns import each_in_turn, in_turn
from mamba_rt.backends import open_backend
from mamba_rt.backends.interface.quantized import Format
from mamba_rt.checkpoint.tokenizer import Tokenizer, open_tokenizer, with_bos
from mamba_rt.engine.fingerprint import WeightHasher
from mamba_rt.engine.inference import BATCH_SIZE, Inference
from mamba_rt.engine.meter import Meter
from mamba_rt.engine.output import Output, Piece
from mamba_rt.engine.request import SamplingParams, token_ids
from mamba_rt.engine.runner import PrefillSequence
from mamba_rt.engine.state import SequenceState, State
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.training.passes import LossProgram
from mamba_rt.utils import schema
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import power_of_two

KEPT_PROGRAMS = 4  # for the shapes used last

Value = TypeVar("Value")
Each: TypeAlias = Value | Sequence[Value]  # one for all prompts, or one for each
Sequences: TypeAlias = Sequence[str | Sequence[int] | np.ndarray] | np.ndarray


class Model:
    """Made by `load`. Threads may share it: their calls take turns."""

    def __init__(
        self,
        network: LanguageModel,
        tokenizer: Tokenizer | None = None,
        source: checkpoint.Checkpoint | None = None,
        bos: bool = True,
    ) -> None:
        """Given a `source`, fills the network with its weights."""
        self._network, self._ops, self._tokenizer, self._source = network, network.ops, tokenizer, source
        self._lock = threading.RLock()
        hasher: Any = WeightHasher(network.parameters)
        if source:
            source.load_into(hasher)
        self._inference = Inference(
            network, source.tokenizer if source and not tokenizer else lambda: tokenizer, hasher
        )
        self._inference.adds_bos = bos
        self._learner = functools.lru_cache(KEPT_PROGRAMS)(functools.partial(_make_learner, network))

    @property
    def vocab_size(self) -> int:
        """The width of the logits, with the checkpoint's padding."""
        return self._network.config.padded_vocab_size

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end a text, by the checkpoint and by its tokenizer. `generate` uses them only if told to."""
        ids, tokenizer = list(self._source.stop_ids) if self._source else [], None
        if not ids:
            tokenizer = self._inference.find_tokenizer()
        else:
            with contextlib.suppress(MambaError):  # a caller who passes only ids may lack the tokenizer's library
                tokenizer = self._own_tokenizer()
        if tokenizer and tokenizer.end_of_text is not None and tokenizer.end_of_text not in ids:
            ids.append(tokenizer.end_of_text)
        return [token for token in ids if token < self.vocab_size]

    def encode(self, text: str, *, bos: bool = False) -> list[int]:
        """With `bos`, the ids open with the tokenizer's opening token, if it has one."""
        tokenizer = self._inference.tokenizer
        ids = tokenizer.encode(schema.convert(str, text, "text"))
        return with_bos(ids, tokenizer.bos if schema.convert(bool, bos, "bos") else None).tolist()

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        checked = token_ids(ids, "the ids", 1, self.vocab_size).tolist() if np.size(ids) else []
        return "".join(map(self._inference.tokenizer.decoder(), [*checked, None]))

    @in_turn
    def forward(self, tokens: ArrayLike, state: State | None = None) -> tuple[np.ndarray, State]:
        """Logits (sequences, length, vocabulary) for tokens (sequences, length), and the state after them."""
        ids = token_ids(tokens, "tokens", 2, self.vocab_size)
        prefills = [PrefillSequence(*pair) for pair in zip(ids, self._inference.memories(state, len(ids)), strict=True)]
        logits, final = self._inference.forward(prefills)
        return logits.reshape(*ids.shape, -1), final

    @in_turn
    def gradients(self, inputs: ArrayLike, targets: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
        """The mean cross-entropy, and its gradients by checkpoint name. A target of -1 is left out."""
        ids = token_ids(inputs, "inputs", 2, self.vocab_size)
        wanted = token_ids(targets, "targets", 2, self.vocab_size, least=-1)
        if ids.shape != wanted.shape:
            raise MambaError(f"inputs have the shape {ids.shape}, but targets {wanted.shape}")
        count = max(1, int((wanted >= 0).sum()))
        # f16 gradients would underflow at 1 / count, so the backward pass runs at a scale that is then divided out.
        boost = power_of_two(count) if self._ops.dtype == np.float16 else 1
        losses = self._learner(ids.shape)(ids, wanted, weight=boost / count)()
        grads = {name: grad / boost for name, grad in self._network.parameters.take_gradients().items()}
        if self._source:
            grads = self._source.as_stored(grads)
        return float(losses.sum(dtype=np.float64) / count), grads

    def generate(
        self,
        prompts: Sequences,
        max_new_tokens: Each[int] = 16,
        temperature: Each[float] = 1.0,
        *,
        top_k: Each[int] = 0,
        top_p: Each[float] = 1.0,
        min_p: Each[float] = 0.0,
        repetition_penalty: Each[float] = 1.0,
        presence_penalty: Each[float] = 0.0,
        frequency_penalty: Each[float] = 0.0,
        logit_bias: Each[Mapping[int, float] | None] = None,
        seed: Each[int | None] = None,
        stop: str | Each[Sequence[str]] = (),
        stop_ids: Each[Sequence[int]] = (),
        state: State | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> list[Any]:
        """What follows each prompt: new ids for ids, and text for text. Each prompt gets what it would get alone."""
        listed = arguments.listed(prompts, "prompts")
        parts: list[list[Any]] = [[] for _ in listed]
        for piece in self.stream(
            listed,
            max_new_tokens,
            temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias,
            seed=seed,
            stop=stop,
            stop_ids=stop_ids,
            state=state,
            batch_size=batch_size,
        ):
            parts[piece.index] += [piece.text] if isinstance(listed[piece.index], str) else piece.ids
        return ["".join(own) if isinstance(prompt, str) else own for prompt, own in zip(listed, parts, strict=True)]

    @in_turn
    def stream(
        self,
        prompts: Sequences,
        max_new_tokens: Each[int] = 16,
        temperature: Each[float] = 1.0,
        *,
        top_k: Each[int] = 0,
        top_p: Each[float] = 1.0,
        min_p: Each[float] = 0.0,
        repetition_penalty: Each[float] = 1.0,
        presence_penalty: Each[float] = 0.0,
        frequency_penalty: Each[float] = 0.0,
        logit_bias: Each[Mapping[int, float] | None] = None,
        seed: Each[int | None] = None,
        stop: str | Each[Sequence[str]] = (),
        stop_ids: Each[Sequence[int]] = (),
        logprobs: Each[bool] = False,
        state: State | None = None,
        batch_size: int = BATCH_SIZE,
    ) -> Iterator[Piece]:
        """`generate`, in pieces as they become known. Leaving the loop ends the work."""
        listed = arguments.listed(prompts, "prompts")
        settings = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "logit_bias": logit_bias,
            "seed": seed,
            "stop": stop,
            "stop_ids": stop_ids,
            "logprobs": logprobs,
        }
        samplings, as_text = arguments.samplings(settings, len(listed)), [isinstance(each, str) for each in listed]
        return self._stream(listed, samplings, as_text, state, batch_size)

    @in_turn
    def chat(
        self,
        conversations: Sequence[Sequence[Mapping[str, Any]]],
        max_new_tokens: Each[int] = 256,
        temperature: Each[float] = 1.0,
        *,
        top_k: Each[int] = 0,
        top_p: Each[float] = 1.0,
        min_p: Each[float] = 0.0,
        repetition_penalty: Each[float] = 1.0,
        presence_penalty: Each[float] = 0.0,
        frequency_penalty: Each[float] = 0.0,
        logit_bias: Each[Mapping[int, float] | None] = None,
        seed: Each[int | None] = None,
        stop: str | Each[Sequence[str]] = (),
        stop_ids: Each[Sequence[int]] = (),
        state: State | None = None,
        batch_size: int = BATCH_SIZE,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[str]:
        """The assistant's reply to each conversation. It ends at `self.stop_ids`, and at any further `stop_ids`."""
        if not isinstance(conversations, list | tuple) or any(isinstance(each, dict) for each in conversations):
            raise MambaError("conversations must be a list of conversations, each of which is a list of messages")
        if not isinstance(template_variables, Mapping | None):
            raise MambaError("'template_variables' must be a mapping of names to values")
        template = self._inference.tokenizer.files.chat_template()
        # A template spells out any opening token itself.
        prompts = [self.encode(template.render(each, tools, template_variables)) for each in conversations]
        settings = {
            "max_new_tokens": max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "logit_bias": logit_bias,
            "seed": seed,
            "stop": stop,
            "stop_ids": stop_ids,
        }
        ends = self.stop_ids
        samplings = [
            dataclasses.replace(each, stop_ids=(*ends, *each.stop_ids))
            for each in arguments.samplings(settings, len(prompts))
        ]
        replies: list[list[str]] = [[] for _ in prompts]
        for piece in self._stream(prompts, samplings, [True] * len(prompts), state, batch_size):
            replies[piece.index].append(piece.text or "")
        return ["".join(parts) for parts in replies]

    @in_turn
    def read(self, sequences: Sequences, state: State | None = None, *, progress: bool = False) -> State:
        """The state after sequences of any lengths. It computes no logits, and its memory does not grow with them."""
        ids, memories = self._sequences(sequences, state)
        prefills = [PrefillSequence(*pair) for pair in zip(ids, memories, strict=True)]
        with progress_bar(sum(map(len, ids)), progress) as bar:
            return self._inference.read(prefills, Meter(bar.update) if progress else None)

    @in_turn
    def score(self, sequences: Sequences, state: State | None = None, *, progress: bool = False) -> list[np.ndarray]:
        """For each sequence, the log-probability of every token but the first, given those before it. A BOS counts."""
        ids, memories = self._sequences(sequences, state)
        with progress_bar(sum(map(len, ids)) - len(ids), progress) as bar:
            scores = self._inference.score(ids, memories, Meter(bar.update) if progress else None)
        return [each.logprobs for each in scores]

    @in_turn
    def save(self, folder: str | os.PathLike[str], dialect: str = "mamba-ssm") -> None:
        """Writes a model folder that `load` opens."""
        network, source = self._network, self._source
        stop_ids, inherited = (source.stop_ids, source.inherited) if source else ((), None)
        checkpoint.save(folder, network.config, network.parameters, self._own_tokenizer(), dialect, stop_ids, inherited)

    def _own_tokenizer(self) -> Tokenizer | None:
        """The one that `load` was given or found in the folder. This needs no network."""
        return self._tokenizer or (self._source.own_tokenizer() if self._source else None)

    def _sequences(
        self, sequences: Sequences, state: State | None
    ) -> tuple[list[np.ndarray], Sequence[SequenceState | None]]:
        listed = arguments.listed(sequences, "sequences")
        ids = [self._inference.ids(each, f"sequence {index}", opens=state is None) for index, each in enumerate(listed)]
        return ids, self._inference.memories(state, len(ids))

    def _stream(
        self,
        prompts: Sequence[Any],
        samplings: Sequence[SamplingParams],
        as_text: Sequence[bool],
        state: State | None,
        batch_size: int,
    ) -> Iterator[Piece]:
        inference, memories = self._inference, self._inference.memories(state, len(prompts))
        requests = [
            inference.request(prompt, f"prompt {index}", samplings[index], memories[index])
            for index, prompt in enumerate(prompts)
        ]
        outputs = inference.stream(requests, as_text, schema.convert(schema.Count, batch_size, "batch_size"))
        return each_in_turn(map(_piece, outputs), self._lock)


def load(
    folder: str | os.PathLike[str],
    device: str = "auto",
    dtype: str = "f32",
    tokenizer: str | os.PathLike[str] | None = None,
    a_activation: str | None = None,
    *,
    gemm: str = "deterministic",
    quantize: str | None = None,
    bos: bool = True,
    adapter: str | os.PathLike[str] | None = None,
) -> Model:
    """Opens a model. `tokenizer` names one to use in place of the model's own. `quantize` is int8, fp8 or int4.

    With `bos`, a text that starts a sequence gets the tokenizer's opening token, if it has one.
    `adapter` names a LoRA adapter in PEFT's format.
    """
    schema.convert(bool, bos, "bos")
    if quantize is not None:
        schema.convert(Format, quantize, "quantize")
    ops = open_backend(device, dtype, gemm=gemm)
    source = checkpoint.Checkpoint(folder, a_activation=a_activation, allow_quantized=True, adapter=adapter)
    chosen = None if tokenizer is None else open_tokenizer(tokenizer)
    layouts = functools.partial(source.layouts, quantize=quantize)
    network = LanguageModel(ops, source.config, choose_layouts=layouts, adapter_ranks=source.adapter_ranks)
    ops.reserve("use a 16-bit dtype, quantised weights or a smaller model")
    return Model(network, chosen, source, bos)


def progress_bar(tokens: int, shown: bool, **options: Any) -> tqdm:
    return tqdm(
        desc="reading", total=tokens, unit=" tokens", unit_scale=True, leave=False, disable=not shown, **options
    )


def _piece(output: Output) -> Piece:
    if output.finish == "error":
        raise MambaError(output.error)
    ending = output.finish, output.stop_id, output.stop_logprob
    return Piece(output.request_id, output.ids, output.text, output.logprobs, *ending)


def _make_learner(network: LanguageModel, shape: tuple[int, int]) -> LossProgram:
    network.parameters.add_gradients()
    loss_scale = network.ops.zeros((1,), network.ops.wide)
    learner = LossProgram(network, shape, loss_scale)
    network.ops.reserve("pass fewer tokens at a time")
    network.ops.write(loss_scale, np.ones(1))
    return learner
