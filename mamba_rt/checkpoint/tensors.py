"""A folder's tensors, seen as our parameters: checks them against the model, and streams them into it."""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mamba_rt.backends.interface.quantized import Layout, Quantized
from mamba_rt.checkpoint import quantized, safetensors_file, tensor_names, weights
from mamba_rt.checkpoint.adapter import Adapter
from mamba_rt.checkpoint.quantized import Packed
from mamba_rt.checkpoint.tensor_names import Span, TensorNames
from mamba_rt.checkpoint.weights import EMBEDDING, HEAD, Stored
from mamba_rt.nn import quantization
from mamba_rt.nn.config import ModelConfig
from mamba_rt.nn.formats import Lora
from mamba_rt.nn.parameters import Parameters, Shape
from mamba_rt.utils.errors import MambaError

BLOCK = 1 << 24  # values that pass through host memory at a time
# Heads that predict further tokens, which plain decoding does not use, and a table that older Llamas store.
UNUSED = re.compile(r"mtp\..*|.*\.rotary_emb\.inv_freq")


class Tensors:
    """Reads only the files' headers until it is asked for values. `entry` is the file to blame for a missing one."""

    def __init__(
        self,
        entry: Path,
        files: list[Path],
        config: ModelConfig,
        names: TensorNames,
        scheme: quantized.Scheme | None,
        adapters: Sequence[Adapter] = (),
    ) -> None:
        self._entry, self.config, self._names = entry, config, names
        self._stored = weights.map_tensors(files)
        if scheme:
            quantized.join(self._stored, scheme)
        self._embedding = weights.key_of(self._spans(EMBEDDING, (1,))[0].name)
        if config.tie_embeddings and HEAD in self._stored:
            self._stored.setdefault(self._embedding, self._stored[HEAD])  # a file may keep either of a tied pair
        for adapter in adapters:
            self._adapt(adapter)

    def spellings(self) -> dict[str, str]:
        """From each tensor's `weights.key_of` to its name in the file."""
        return {key: stored.name for key, stored in self._stored.items()}

    def check(self, name: str, shape: Shape) -> list[tuple[Span, Stored]]:
        """The parts of one of our parameters, if all are there and fit."""
        parts = []
        for span in self._spans(name, shape):
            if not (stored := self._stored.get(weights.key_of(span.name))):
                raise MambaError(f"{self._entry}: tensor {span.name!r} is missing")
            if stored.values.shape != span.shape:
                raise stored.refusal(f"has the shape {stored.values.shape}, but the config gives {span.shape}")
            if not isinstance(stored.values, Packed) and stored.values.dtype.kind in "iu":
                code = safetensors_file.CODES[stored.values.dtype]
                raise stored.refusal(f"is {code!r}, not a floating-point type")
            parts.append((span, stored))
        return parts

    def packed_layouts(self, shapes: Mapping[str, Shape]) -> dict[str, Layout]:
        """Of the projections that are stored quantised. The parts of one must group their columns alike."""
        layouts = {}
        for name, shape in shapes.items():
            parts = [stored for _, stored in self.check(name, shape)]
            if not (packed := next((part for part in parts if isinstance(part.values, Packed)), None)):
                continue
            layout = packed.values.layout
            for part in parts:
                if not isinstance(part.values, Packed):
                    raise part.refusal(f"is not quantised, but shares a product with {packed.name!r}, which is")
                if not np.array_equal(part.values.layout.columns, layout.columns):
                    raise part.refusal(f"has another act-order ('desc_act') than {packed.name!r}, in the same product")
            layouts[name] = Layout(layout.format, (shape[0], shape[1]), layout.columns)
        return layouts

    def adapter_rank(self, name: str, shape: Shape) -> int:
        """What a parameter's adapters need, if they are kept apart from it."""
        return len(_factors(self.check(name, shape))[1])

    def load_into(self, parameters: Parameters) -> None:
        """Writes nothing unless every tensor fits. Adapters are merged, except into a quantised matrix.

        A model with a larger vocabulary gets the mean of the stored rows for its new tokens.
        """
        shapes, table = parameters.shapes, (self.config.padded_vocab_size, self.config.d_model)
        grown = [name for name in (EMBEDDING, HEAD) if name in shapes and shapes[name][0] > table[0]]
        sources = {name: self.check(name, table if name in grown else shape) for name, shape in shapes.items()}
        for name in parameters.layouts:
            _check_room(parameters, name, sources[name])
        self._refuse_others({weights.key_of(span.name) for parts in sources.values() for span, _ in parts})
        for name, parts in sources.items():
            if layout := parameters.layouts.get(name):
                parameters.write(name, _quantized([(span, replace(each, terms=())) for span, each in parts], layout))
                _write_factors(parameters, name, *_factors(parts))
            elif name in grown:
                parameters.write_blocks(name, _with_mean_rows(_blocks(parts), shapes[name][0]))
            else:
                parameters.write_blocks(name, _blocks(parts))

    def _adapt(self, adapter: Adapter) -> None:
        """It may untie the head from the embedding, and bring a larger vocabulary."""
        stored, config = self._stored, self.config
        if config.tie_embeddings and self._embedding in stored:
            stored.setdefault(HEAD, stored[self._embedding])
            config = replace(config, tie_embeddings=not any(map(adapter.unties, (self._embedding, HEAD))))
        adapter.apply(stored)
        if config.tie_embeddings and self._embedding in adapter.whole:
            stored[HEAD] = stored[self._embedding]
        embedding = adapter.whole.get(self._embedding)
        if embedding and embedding.values.ndim == 2 and len(embedding.values) != config.padded_vocab_size:
            multiple = math.gcd(len(embedding.values), config.pad_vocab_size_multiple)
            config = replace(config, vocab_size=len(embedding.values), pad_vocab_size_multiple=multiple)
        self.config = config

    def _spans(self, name: str, shape: Shape) -> list[Span]:
        return tensor_names.spans_of(name, shape, self.config, self._names)

    def _refuse_others(self, used: set[str]) -> None:
        for key, stored in self._stored.items():
            if key == HEAD and self.config.tie_embeddings:
                if not _same(stored, self._stored[self._embedding]):
                    raise stored.refusal("differs from the embedding, to which the config ties it")
            elif key not in used and not UNUSED.fullmatch(key) and not self._is_idle_bias(key):
                raise stored.refusal("has no place in the model that the config describes")

    def _is_idle_bias(self, key: str) -> bool:
        """Some GPTQ tools give every layer a bias, of zeros if it had none."""
        weight = self._stored.get(key.removesuffix(".bias") + ".weight")
        return bool(weight and isinstance(weight.values, Packed) and not self._stored[key].values.any())


def _blocks(parts: list[tuple[Span, Stored]]) -> Iterator[np.ndarray]:
    """A parameter's rows in order, a few at a time. Each block leaves memory before the next is read."""
    for span, stored in parts:
        values = stored.values.read().expanded() if isinstance(stored.values, Packed) else stored.values
        if span.stacked:
            values = values.reshape(-1, values.shape[-1])
        rows, step = values[span.first : span.first + span.count], max(1, BLOCK // math.prod(values.shape[1:]))
        for first in range(0, len(rows), step):
            block = rows[first : first + step]
            for term in stored.terms:
                wide = np.promote_types(block.dtype, np.float32)
                up = term.up[span.first + first :][: len(block)]
                block = block.astype(wide) + term.scale * up.astype(wide) @ term.down.astype(wide)
            yield block
            stored.release()


def _with_mean_rows(blocks: Iterator[np.ndarray], rows: int) -> Iterator[np.ndarray]:
    sums, count = [], 0
    for block in blocks:
        sums.append(block.sum(axis=0, dtype=np.float64))
        count += len(block)
        yield block
    yield np.tile(np.sum(sums, axis=0) / count, (rows - count, 1))


def _factors(parts: list[tuple[Span, Stored]]) -> tuple[np.ndarray, np.ndarray]:
    """One `up` and one `down` whose product is all that adapters add to the parts. Equal `down`s are kept once."""
    starts = np.cumsum([0, *(span.count for span, _ in parts)])
    pairs = {b"": (np.zeros((starts[-1], 0), np.float32), np.zeros((0, parts[0][0].shape[-1]), np.float32))}
    for start, (span, stored) in zip(starts, parts, strict=False):
        for term in stored.terms:
            blank = np.zeros((starts[-1], len(term.down)), np.float32)
            up, _ = pairs.setdefault(term.down.tobytes(), (blank, term.down.astype(np.float32)))
            up[start : start + span.count] += term.scale * term.up[span.first :][: span.count].astype(np.float32)
    ups, downs = zip(*pairs.values(), strict=True)
    return np.hstack(ups), np.vstack(downs)


def _check_room(parameters: Parameters, name: str, parts: list[tuple[Span, Stored]]) -> None:
    down, rank = parameters.adapters.get(f"{name}.lora_down"), len(_factors(parts)[1])
    if rank > (down.shape[0] if down else 0):
        origin = next(term.origin for _, stored in parts for term in stored.terms)
        if parameters.entries[name].experts:
            raise origin.refusal("adapts an expert, which must then not be quantised")
        raise origin.refusal(f"cannot be merged into quantised weights: train {name!r} with a LoRA of rank {rank}")


def _write_factors(parameters: Parameters, name: str, up: np.ndarray, down: np.ndarray) -> None:
    """A LoRA of a higher rank keeps the rest of its first values."""
    if len(down) and isinstance(lora := parameters.entries[name].format, Lora):
        more_up, more_down = (parameters.read(f"{name}.{part}") for part in ("lora_up", "lora_down"))
        more_up[:, : len(down)], more_down[: len(down)] = up / lora.scale, down
        parameters.write(f"{name}.lora_up", more_up)
        parameters.write(f"{name}.lora_down", more_down)


def _quantized(parts: list[tuple[Span, Stored]], layout: Layout) -> Quantized:
    pieces: Iterator[Quantized]
    if isinstance(parts[0][1].values, Packed):
        pieces = _packed_pieces(parts)
    else:
        with_rows = functools.partial(Layout, layout.format, columns=layout.columns)
        pieces = (quantization.quantize(block, with_rows(block.shape)) for block in _blocks(parts))
    matrix, first = Quantized.blank(layout), 0
    for piece in pieces:
        rows = slice(first, first + len(piece.codes))
        matrix.codes[rows], matrix.scales[rows], matrix.zeros[rows] = piece.codes, piece.scales, piece.zeros
        first = rows.stop
    return matrix


def _packed_pieces(parts: list[tuple[Span, Stored]]) -> Iterator[Quantized]:
    for span, stored in parts:
        whole, step = stored.values.read(), max(1, BLOCK // span.shape[1])
        for first in range(span.first, span.first + span.count, step):
            rows = slice(first, min(first + step, span.first + span.count))
            yield Quantized(whole.layout, whole.codes[rows], whole.scales[rows], whole.zeros[rows])
            stored.release()


def _same(a: Stored, b: Stored) -> bool:
    shape = b.values.shape
    if a.values.shape != shape:
        return False
    ours, theirs = (_blocks([(Span(each.name, shape, 0, shape[0]), each)]) for each in (a, b))
    return all(np.array_equal(x, y, equal_nan=True) for x, y in zip(ours, theirs, strict=True))
