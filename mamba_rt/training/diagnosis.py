"""Finds the first tensor of a step that is not finite."""

import math

import numpy as np

from mamba_rt.backends.interface.runtime import Batch
from mamba_rt.data.batches import Windows
from mamba_rt.training.step import Learner, Loss


def first_fault(learner: Learner, step: int, windows: Windows) -> str:
    """Runs the step again without its update, and looks through it in the order in which it is computed."""
    ops, parameters = learner.ops, learner.network.parameters
    learner.optimizer.gather_masters()
    for name in parameters.entries:
        if not _finite(parameters.read(name)):
            return f"{name} is not finite"
    for entry in parameters.learned.values():
        ops.write(entry.parameter.grad, np.zeros(entry.shape, ops.wide))  # a later step may have begun to add to it
    if learner.carried is not None:
        ops.write(learner.carried, np.zeros(learner.carried.shape, ops.wide))
    if not math.isfinite(Loss(list(learner.passes(step, windows)), 1, learner.team).wait()):
        for batch in map(Windows, *windows):
            for segment in learner.segments:
                for layer in filter(None, learner.team.each(_first_output(learner, batch.part(segment)))):
                    return f"the output of {layer} is not finite"
        return "the loss is not finite, though the output of every layer is"
    largest = 0.0, ""
    for name, entry in reversed(parameters.learned.items()):
        gradient = ops.read(entry.parameter.grad)
        if not _finite(gradient):
            return f"the gradient of {name} is not finite"
        largest = max(largest, (float(np.abs(gradient).max()), name))
    return f"the gradient's norm is not finite (on a second pass, {largest[1]} has the largest, {largest[0]:.3g})"


def _first_output(learner: Learner, batch: Windows) -> str | None:
    ops, network = learner.ops, learner.network
    positions, values = ops.zeros(learner.shape, np.int32), batch.tokens.shape[2:]
    inputs = ops.zeros((batch.positions.size, *values), ops.dtype if values else np.int32)
    program = ops.compile(lambda: network.stack.branches(network.embed(inputs), Batch(positions)))
    ops.write(inputs, batch.tokens)
    ops.write(positions, batch.positions)
    parts = ["mixer", "mlp"] if network.config.d_intermediate else ["mixer"]
    names = [f"backbone.layers.{index}.{part}" for index in range(network.config.n_layer) for part in parts]
    return next((name for name, output in zip(names, program(), strict=True) if not _finite(ops.read(output))), None)


def _finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())
