"""AdamW, and perhaps Muon, over the flat parameter buffers, with clipping and loss scaling."""

import math
from collections.abc import Iterator

import numpy as np

from mamba_rt.backends.interface.core import Matrices, Status
from mamba_rt.backends.interface.runtime import Tensor, split
from mamba_rt.distributed.group import ALONE, ProcessGroup
from mamba_rt.nn.parameters import ALIGNMENT, Entry, Parameters, Role
from mamba_rt.optim import muon
from mamba_rt.optim.config import OptimConfig
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.sizes import round_up

FIRST_LOSS_SCALE = 2.0**16  # in f16; other types have the range to do without
GROWTH_INTERVAL = 1000  # clean updates before the loss scale doubles


class Optimizer:
    """Building one takes no memory yet; `reset` comes before the first step, unless the tensors are restored.

    In a group, each rank keeps the moments of one shard of the weights, updates that shard and sends it to the others.
    """

    def __init__(self, parameters: Parameters, config: OptimConfig, group: ProcessGroup = ALONE) -> None:
        self.parameters, self.config, self.ops = parameters, config, parameters.ops
        self.scales_loss = self.ops.dtype == np.float16
        self.collectives = group.connect(self.ops)
        self._shards = {role: group.shards(span, ALIGNMENT) for role, span in parameters.spans.items()}
        self._hidden = [entry for entry in parameters.learned.values() if entry.projection and config.method == "muon"]
        if config.method == "muon" and not self._hidden:
            raise MambaError("'optim.method=muon' is for the blocks' matrices, which 'finetune' freezes: use adamw")
        self._shards[Role.MATRIX] = [
            slice(*map(self._edge, (each.start, each.stop))) for each in self._shards[Role.MATRIX]
        ]
        own = {role: shards[group.rank] for role, shards in self._shards.items()}
        sizes = [shard.stop - shard.start for shard in own.values()]
        self.moments = self.ops.zeros((2, sum(sizes)), self.ops.wide)
        self._own = {role: (own[role], part) for role, part in zip(own, split(self.moments, *sizes), strict=True)}
        self.status = self.ops.zeros((len(Status._fields),), np.float64)
        self.loss_scale = self.ops.zeros((1,), self.ops.wide)
        self._learning_rate = self.ops.zeros((1,), self.ops.wide)
        self.program = self.ops.compile(self._update)
        self._share_masters = self.ops.compile(lambda: self._share(parameters.master, Role.MATRIX))

    def reset(self) -> None:
        self.ops.write(self.loss_scale, np.array([FIRST_LOSS_SCALE if self.scales_loss else 1]))

    def step(self, learning_rate: float) -> None:
        """Applies and clears the gradients. Ones that are not finite are counted and change nothing."""
        self.ops.write(self._learning_rate, np.array([learning_rate]))
        self.program()

    def all_reduce_gradients(self) -> None:
        """An op, which ends the last backward pass before a `step`."""
        if self.collectives:
            self.collectives.all_reduce(self.parameters.grads)

    def gather_masters(self) -> None:
        """Comes before weights are read, since a step sends the other ranks only the 16-bit copy of a matrix."""
        if self.collectives and self.parameters.copy is not None:
            self._share_masters()

    def moments_of(self, entry: Entry) -> tuple[Tensor, int]:
        """Two rows for those of a parameter's elements that are in this rank's shard, and the first one's index."""
        shard, moments = self._own[entry.role]
        offset = entry.offset - shard.start
        first, end = max(0, offset), max(0, offset + math.prod(entry.shape))
        return moments[:, first:end], first - offset

    def _update(self) -> None:
        flat, config, matrices = self.parameters, self.config, self.parameters.spans[Role.MATRIX].start
        self.ops.clip_and_unscale(
            self.status, self.loss_scale, flat.grads, config.clip, GROWTH_INTERVAL * self.scales_loss
        )
        copies: dict[Role, Tensor] = {} if flat.copy is None else {Role.MATRIX: flat.copy}
        for role, (shard, moments) in self._own.items():
            decay = config.vector_decay if role is Role.VECTOR else config.weight_decay
            for span in self._between_hidden(shard):
                copy = copies[role][_moved(span, matrices)] if role in copies else None
                buffers = flat.master[span], copy, flat.grads[span], moments[:, _moved(span, shard.start)]
                self.ops.adamw(*buffers, self.status, self._learning_rate, config.betas, config.eps, decay)
        hidden = self._hidden_in(self._own[Role.MATRIX][0])
        for group in muon.groups(part for entry in hidden for part in self._matrices(entry)):
            scale = muon.update_scale(group[0].shape)
            self.ops.muon(group, self.status, self._learning_rate, config.momentum, scale, config.weight_decay)
        if self.collectives:
            self.collectives.clear(flat.grads)
            for role in self._shards:
                if role in copies:
                    self._share(copies[role], role, matrices)
                else:
                    self._share(flat.master, role)
        for entry in flat.learned.values():
            entry.format.refresh()

    def _share(self, flat: Tensor, role: Role, start: int = 0) -> None:
        if self.collectives:
            self.collectives.all_gather([flat[_moved(shard, start)] for shard in self._shards[role]])

    def _edge(self, offset: int) -> int:
        """Moves an edge between shards out of any matrix of Muon's, which one rank must have whole."""
        cut = (_span(entry) for entry in self._hidden if entry.offset < offset < _span(entry).stop)
        return next((min(span.start, span.stop, key=lambda edge: abs(edge - offset)) for span in cut), offset)

    def _hidden_in(self, shard: slice) -> list[Entry]:
        return [entry for entry in self._hidden if shard.start <= entry.offset < shard.stop]

    def _between_hidden(self, shard: slice) -> list[slice]:
        """The parts of a shard that AdamW updates."""
        holes = [_span(entry) for entry in self._hidden_in(shard)]
        starts, stops = [shard.start, *(hole.stop for hole in holes)], [*(hole.start for hole in holes), shard.stop]
        return [slice(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]

    def _matrices(self, entry: Entry) -> Iterator[Matrices]:
        """Muon's momentum takes the place of AdamW's first moment."""
        (shard, moments), (master, *copy) = self._own[Role.MATRIX], self.parameters.homes(entry)
        momentum = entry.view(moments[0], shard.start)
        for rows, count in muon.runs(entry.parts or entry.shape[:1]):
            narrow = copy[0][rows] if copy else None
            yield Matrices(master[rows], narrow, entry.parameter.grad[rows], momentum[rows], count)


def _span(entry: Entry) -> slice:
    return slice(entry.offset, entry.offset + round_up(math.prod(entry.shape), ALIGNMENT))


def _moved(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
