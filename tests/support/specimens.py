"""Models with seeded random weights, and a harness that reaches every input and output of a training pass."""

import functools
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from backends import assert_close, backend, tensor
from families import config_of
from mamba_rt.api.model import Model
from mamba_rt.backends.interface.runtime import Carry
from mamba_rt.engine.output import OutputStream
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.nn.parameters import Role
from mamba_rt.training.passes import Carried, LossProgram

CAPACITY = 256


@functools.cache
def weights_of(config):
    """Off their first values, so that no bias is zero and no gain is one; exact in bf16."""
    parameters, random = LanguageModel(backend("cpu-f32"), config).parameters, np.random.default_rng(0)
    parameters.initialize(seed=0)
    weights = {}
    for name, entry in parameters.entries.items():
        noise = random.normal(0, 0.3, entry.shape) if entry.role is Role.VECTOR else 0
        gain = 8 if config.is_dragon and entry.role is Role.MATRIX else 1  # or its layers would hardly count
        gain *= 3 if name.endswith("norm.alpha") else 1  # for the same reason
        weights[name] = (gain * parameters.read(name) + noise).astype(ml_dtypes.bfloat16).astype(np.float32)
    return weights


def network(case, name, training=False, graphs=True, isolate=False, **changes):
    made = LanguageModel(backend(name, graphs, isolate), config_of(case, **changes), training)
    for key, values in weights_of(made.config).items():
        made.parameters.write(key, values)
    return made


def model(case, name, **options):
    return Model(network(case, name, **options))


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 61, shape)


def logprobs_from(loop, requests):
    """Runs the requests to their ends. Their log-probabilities, request after request."""
    for index, request in enumerate(requests):
        loop.add(OutputStream(index, request, None))
    outputs = []
    while loop.busy:
        outputs += loop.step()
    return [each for output in sorted(outputs, key=lambda output: output.request_id) for each in output.logprobs]


def positions(*rows, length):
    """Each row lists its documents' lengths; the rest of it is padding."""
    made = np.full((len(rows), length), -1)
    for row, lengths in zip(made, rows, strict=True):
        row[: sum(lengths)] = [position for each in lengths for position in range(each)]
    return made


@dataclass
class Outcome:
    losses: np.ndarray
    grads: dict
    final: np.ndarray
    d_initial: np.ndarray

    @property
    def tensors(self):
        return {"losses": self.losses, "final": self.final, "d_initial": self.d_initial} | self.grads


def train_pass(net, ids, where, initial=None, d_final=0, seed=None, recompute="none"):
    """One pass over `ids`, whose last column is only a target. The loss is the sum over tokens, over 64."""
    ops, shape = net.ops, (len(ids), net.stack.layout.width(CAPACITY))
    scale = (32 if net.config.is_dragon else 1024) if ops.dtype == np.float16 else 1  # as training would settle on
    given = 0 if initial is None else initial, 0, 0, d_final * scale
    states = [tensor(ops, np.broadcast_to(values, shape), ops.wide) for values in given]
    net.parameters.add_gradients()
    options = seed is not None, recompute, Carried(Carry(*states[:2]), Carry(*states[2:]), CAPACITY)
    program = LossProgram(net, where.shape, tensor(ops, np.array([scale]), ops.wide), *options)
    losses = program(ids[:, :-1], np.where(where >= 0, ids[:, 1:], -1), where, 1 / 64, seed or 0)()
    grads = {name: grad / scale for name, grad in net.parameters.take_gradients().items()}
    return Outcome(losses.reshape(where.shape), grads, ops.read(states[1]), ops.read(states[2]) / scale)


def gradient_slack(case, name):
    """RWKV-8's backward pass keeps two terms in bf16 that then nearly cancel. The rounding backend cannot see those."""
    return 3 if "rwkv8" in case and name.endswith("bf16") else 1


def logits_in_pieces(specimen, ids, cuts):
    pieces, state = [], None
    for piece in np.split(ids, cuts, axis=1):
        logits, state = specimen.forward(piece, state)
        pieces.append(logits)
    return np.concatenate(pieces, axis=1)


def share_projections(ops, reference, name):
    """Rounding moves a few values across a ReLU's corner or to the next code, and there gradients jump.

    So the next pass of `reference` checks its results of `project` against those of `ops`, and goes on from these.
    """
    results = []

    def noting(*arguments, project=ops.project):
        out = project(*arguments)
        results.append(ops.zeros(out.shape, ops.wide))
        ops.convert(results[-1], out)
        return out

    def following(*arguments, project=reference.project):
        found = ops.read(results.pop(0)).astype(reference.dtype)
        assert_close(found, project(*arguments), name, "a projection", slack=4)
        return found

    ops.project, reference.project = noting, following
