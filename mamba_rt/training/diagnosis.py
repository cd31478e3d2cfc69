"""Finds the first tensor of a step that is not finite."""

import math

import numpy as np

from mamba_rt.data.batches import DataBatch
from mamba_rt.training.passes import Carried, Passes
from mamba_rt.training.step import Loss, TrainStep


def first_fault(train_step: TrainStep, step: int, windows: DataBatch) -> str:
    """Runs the step again without its update, and looks through it in the order in which it is computed."""
    ops, parameters = train_step.ops, train_step.network.parameters
    train_step.optimizer.gather_masters()
    for name in parameters.entries:
        if not _finite(parameters.read(name)):
            return f"{name} is not finite"
    for entry in parameters.learned.values():
        ops.write(entry.parameter.grad, np.zeros(entry.shape, ops.wide))  # a later step may have begun to add to it
    if train_step.carried is not None:
        ops.write(train_step.carried, np.zeros(train_step.carried.shape, ops.wide))
    if not math.isfinite(Loss(list(train_step.passes(step, windows)), 1, train_step.group).wait()):
        for batch in map(DataBatch, *windows):
            for segment in train_step.segments:
                for layer in filter(None, train_step.group.all_gather(_first_output(train_step, batch.part(segment)))):
                    return f"the output of {layer} is not finite"
        return "the loss is not finite, though the output of every layer is"
    largest = 0.0, ""
    for name, entry in reversed(parameters.learned.items()):
        gradient = ops.read(entry.parameter.grad)
        if not _finite(gradient):
            return f"the gradient of {name} is not finite"
        largest = max(largest, (float(np.abs(gradient).max()), name))
    return f"the gradient's norm is not finite (on a second pass, {largest[1]} has the largest, {largest[0]:.3g})"


def _first_output(train_step: TrainStep, batch: DataBatch) -> str | None:
    ops, network = train_step.ops, train_step.network
    passes = Passes(network, train_step.shape, learning=False, dropout=False, recompute="none", carried=Carried())
    program = ops.compile(lambda: network.stack.branches(network.embed(passes.inputs["x"]), passes.ctx))
    passes.upload(batch.tokens, batch.positions)
    outputs = zip(network.stack.block_names, program(), strict=True)
    return next((name for name, output in outputs if not _finite(ops.read(output))), None)


def _finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())
