"""The public face of a model: NumPy arrays and lists in, the same out. docs/api.md describes it."""

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mamba_rt import checkpoint, schema
from mamba_rt.config import ModelConfig
from mamba_rt.devices import open_backend
from mamba_rt.errors import MambaError
from mamba_rt.generate import Engine, Request, Sampling, pace, power_of_two
from mamba_rt.loss import LossProgram
from mamba_rt.models.lm import LanguageModel
from mamba_rt.models.stack import Pass
from mamba_rt.ops.runtime import Batch, Carry
from mamba_rt.tokenizer import Tokenizer

MAX_SLOTS = 64  # sequences decoded at a time, unless the caller says otherwise
KEPT_PROGRAMS = 4  # of each kind, for the shapes used last


@dataclass(frozen=True, eq=False)
class State:
    """What a model remembers of a batch of sequences. It never changes, so it can be continued many times."""

    _config: ModelConfig
    _length: int
    _blocks: list[np.ndarray]


class Model:
    """Made by `load`."""

    def __init__(self, network: LanguageModel, tokenizer: Callable[[], Tokenizer | None] = lambda: None) -> None:
        self._network, self._ops, self._config = network, network.ops, network.config
        self._tokenizer = tokenizer
        self._reader = functools.lru_cache(KEPT_PROGRAMS)(functools.partial(_make_reader, network))
        self._learner = functools.lru_cache(KEPT_PROGRAMS)(functools.partial(_make_learner, network))
        self._engine = functools.lru_cache(1)(functools.partial(Engine, network))

    def forward(self, tokens: ArrayLike, state: State | None = None) -> tuple[np.ndarray, State]:
        """Logits (sequences, length, vocabulary) for tokens (sequences, length), and the state after them."""
        ids = self._ids(tokens, "tokens", dimensions=2)
        done = 0 if state is None else self._checked(state, len(ids))._length
        capacity = self._capacity(done + ids.shape[1])
        widths = self._network.stack.state_widths(capacity)
        edges = np.cumsum([0, *widths])
        initial = np.zeros((len(ids), edges[-1]), self._ops.wide)
        for start, block in zip(edges, state._blocks if state else [], strict=False):
            initial[:, start : start + block.shape[1]] = block
        positions = np.broadcast_to(done + np.arange(ids.shape[1]), ids.shape)
        logits, final = self._reader(ids.shape, capacity)(np.stack([ids, positions]), initial)
        after = State(self._config, done + ids.shape[1], np.split(final, edges[1:-1], axis=1))
        return logits.reshape(*ids.shape, -1), after

    def gradients(self, inputs: ArrayLike, targets: ArrayLike) -> tuple[float, dict[str, np.ndarray]]:
        """The mean cross-entropy, and its gradients by checkpoint name. A target of -1 is left out."""
        ids, wanted = self._ids(inputs, "inputs", dimensions=2), self._ids(targets, "targets", dimensions=2, least=-1)
        if ids.shape != wanted.shape:
            raise MambaError(f"inputs have the shape {ids.shape}, but targets {wanted.shape}")
        count = max(1, int((wanted >= 0).sum()))
        # f16 gradients would underflow at 1 / count, so the backward pass runs at a scale that is then divided out.
        boost = power_of_two(count) if self._ops.dtype == np.float16 else 1
        losses = self._learner(ids.shape)(ids, wanted, weight=boost / count)()
        grads = {name: grad / boost for name, grad in self._network.parameters.take_gradients().items()}
        return float(losses.sum(dtype=np.float64) / count), grads

    def generate(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 16, temperature: float = 1.0, **sampling: Any
    ) -> list[list[int]]:
        """The new ids for each prompt. Each prompt gets what it would get alone."""
        outputs: list[list[int]] = [[] for _ in self._listed(prompts)]
        for index, token in self.stream(prompts, max_new_tokens, temperature, **sampling):
            outputs[index].append(token)
        return outputs

    def stream(
        self, prompts: Sequence[Sequence[int]], max_new_tokens: int = 16, temperature: float = 1.0, **sampling: Any
    ) -> Iterator[tuple[int, int]]:
        """`generate`, as pairs of a prompt's index and its next id, each as soon as it is known."""
        slots = schema.convert(schema.Count, sampling.pop("batch_size", MAX_SLOTS), "batch_size")
        if sampling.get("seed") is None:
            sampling["seed"] = [int.from_bytes(os.urandom(8)) for _ in self._listed(prompts)]
        seeds = schema.convert(tuple[schema.Seed, ...], sampling.pop("seed"), "seed")
        if len(seeds) not in (1, len(self._listed(prompts))):
            raise MambaError(f"'seed' must be one number, or one for each of the {len(prompts)} prompts")
        shared = {"max_new_tokens": max_new_tokens, "temperature": temperature, **sampling}
        requests = [
            Request(
                self._ids(prompt, f"prompt {index}", dimensions=1, vocabulary=self._config.vocab_size),
                schema.build(Sampling, {**shared, "seed": seeds[index % len(seeds)]}),
            )
            for index, prompt in enumerate(prompts)
        ]
        return self._serve(requests, slots)

    def save(self, folder: str | os.PathLike[str]) -> None:
        checkpoint.save(folder, self._network.config, self._network.parameters, self._tokenizer())

    def _serve(self, requests: list[Request], most_slots: int) -> Iterator[tuple[int, int]]:
        if not requests:
            return
        longest = max(len(request.prompt) + request.sampling.max_new_tokens for request in requests)
        shape = min(most_slots, power_of_two(len(requests))), self._capacity(longest + pace(self._network)[0])
        engine = self._engine(*shape)
        if engine.busy:  # another stream is still open
            engine = Engine(self._network, *shape)
        yield from engine.run(requests)

    def _capacity(self, tokens: int) -> int:
        """Room for that many tokens, in few enough sizes that programs are reused."""
        stack, capacity = self._network.stack, max(64, power_of_two(tokens))
        return 0 if stack.state_widths(capacity) == stack.state_widths(0) else capacity

    def _checked(self, state: State, sequences: int) -> State:
        if not isinstance(state, State) or state._config != self._config:
            raise MambaError("the state does not come from this model")
        if len(state._blocks[0]) != sequences:
            raise MambaError(f"the state holds {len(state._blocks[0])} sequences, but the tokens {sequences}")
        return state

    def _listed(self, prompts: Any) -> Sequence[Any]:
        if isinstance(prompts, str | bytes) or not hasattr(prompts, "__len__"):
            raise MambaError("prompts must be a list of lists of token ids")
        return prompts

    def _ids(self, values: Any, name: str, dimensions: int, least: int = 0, vocabulary: int = 0) -> np.ndarray:
        form = "a list of token ids" if dimensions == 1 else "an array of token ids, (sequences, length)"
        try:
            ids = np.asarray(values)
        except ValueError:
            raise MambaError(f"{name} must be {form}, with rows of one length") from None
        if ids.size == 0:
            raise MambaError(f"{name} must hold at least one token")
        if ids.ndim != dimensions or ids.dtype.kind not in "iu":
            raise MambaError(f"{name} must be {form}, not {ids.dtype} of shape {ids.shape}")
        vocabulary = vocabulary or self._config.padded_vocab_size
        if (outside := ids[(ids < least) | (ids >= vocabulary)]).size:
            raise MambaError(f"id {outside[0]} in {name} is outside the vocabulary of {vocabulary}")
        return ids.astype(np.int32)


def load(folder: str | os.PathLike[str], device: str = "auto", dtype: str = "f32") -> Model:
    """Opens a model folder."""
    source = checkpoint.Checkpoint(folder)
    network = LanguageModel(open_backend(device, dtype), source.config)
    network.ops.reserve("use a 16-bit dtype or a smaller model")
    source.load_into(network.parameters)
    return Model(network, source.tokenizer)


def _make_reader(
    network: LanguageModel, shape: tuple[int, int], capacity: int
) -> Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    ops = network.ops
    inputs = ops.zeros((2, shape[0] * shape[1]), np.int32)
    state = ops.zeros((shape[0], sum(network.stack.state_widths(capacity))), ops.wide)
    run = Pass(Batch(inputs[1].reshape(*shape)), Carry(state, state), capacity=capacity)
    program = ops.compile(lambda: network.logits(inputs[0], run))
    ops.reserve("pass fewer tokens at a time")

    def read(tokens_and_positions: np.ndarray, initial: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        ops.write(inputs, tokens_and_positions)
        ops.write(state, initial)
        return ops.read(program()), ops.read(state)

    return read


def _make_learner(network: LanguageModel, shape: tuple[int, int]) -> LossProgram:
    network.parameters.add_gradients()
    loss_scale = network.ops.zeros((1,), network.ops.wide)
    learner = LossProgram(network, shape, loss_scale)
    network.ops.reserve("pass fewer tokens at a time")
    network.ops.write(loss_scale, np.ones(1))
    return learner
