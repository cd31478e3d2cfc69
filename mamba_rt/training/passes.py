"""The programs that take batches of one shape through a model in training, and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mamba_rt.backends.interface.inputs import Field, Inputs
from mamba_rt.backends.interface.moe import Balance
from mamba_rt.backends.interface.runtime import Batch, Carry, Tensor
from mamba_rt.nn.blocks import ForwardContext, Recompute
from mamba_rt.training.objectives import CrossEntropy, Network, Objective


@dataclass(frozen=True)
class Carried:
    """States that the batch starts from and leaves, and their gradients, as rows of the model's `StateLayout`."""

    state: Carry = Carry()
    d_state: Carry = Carry()
    capacity: int = 0
    compact: bool = False


class Passes:
    """A batch's inputs on the device, and the ops of its two passes. The subclasses put those into programs."""

    def __init__(
        self,
        network: Network,
        shape: tuple[int, int],
        learning: bool,
        dropout: bool,
        recompute: Recompute,
        carried: Carried,
        **fields: Field,
    ) -> None:
        self.network, self.ops, self.shape, self.learning = network, network.ops, shape, learning
        fields |= network.input_fields(shape[0] * shape[1])
        self.inputs = Inputs(self.ops, seed=((1,), np.uint64), positions=(shape, np.int32), **fields)
        cache, d_cache = (
            network.stack.layout.split(rows, carried.capacity, carried.compact)
            for rows in (carried.state, carried.d_state)
        )
        batch = Batch(self.inputs["positions"], "train", backward=learning)
        self.ctx = ForwardContext(batch, cache, d_cache, self.inputs["seed"] if dropout else None, recompute)

    def upload(self, x: np.ndarray, positions: np.ndarray | None, seed: int = 0, **values: Any) -> None:
        """Without `positions`, each row is one document."""
        if positions is None:
            positions = np.broadcast_to(np.arange(self.shape[1]), self.shape)
        if self.learning and "order" in self.inputs.host:
            values["order"] = np.argsort(x, axis=None, kind="stable")
        self.inputs.upload(seed=seed, positions=positions, x=x, **values)

    def _forward(self) -> tuple[Tensor, list[Any]]:
        return self.network.stack.forward(self.network.embed(self.inputs["x"]), self.ctx)

    def _backward(self, kept: list[Any], d_features: Tensor) -> Tensor:
        return self.network.embed_backward(self.inputs, self.network.stack.backward(kept, d_features, self.ctx))


class LossProgram(Passes):
    """One program from the inputs to the losses. Given a `loss_scale`, it goes on to add to the gradients.

    `balance_loss` weighs the experts' mean load-balancing loss, which only enters the gradients. `then` may add ops to
    the end of the program. With `token_weights`, each token's loss has a weight of its own.
    """

    def __init__(
        self,
        network: Network,
        shape: tuple[int, int],
        loss_scale: Tensor = None,
        dropout: bool = False,
        recompute: Recompute = "none",
        carried: Carried = Carried(),
        objective: Objective = CrossEntropy(),
        balance_loss: float = 0.0,
        then: Callable[[], None] = lambda: None,
        token_weights: bool = False,
    ) -> None:
        tokens = shape[0] * shape[1]
        weights = (tokens if token_weights else 1,), network.ops.wide
        fields = {"weight": weights, "targets": objective.targets(network, tokens)}
        super().__init__(network, shape, loss_scale is not None, dropout, recompute, carried, **fields)

        if balance_loss and (counts := network.stack.expert_counts) is not None:
            balance = Balance(balance_loss / counts.shape[0], self.inputs["weight"], loss_scale)
            self.ctx = replace(self.ctx, balance=balance)

        def program() -> Tensor:
            features, kept = self._forward()
            targets, weight = self.inputs["targets"], self.inputs["weight"]
            losses, d_features = objective.losses(network, features, targets, weight, loss_scale)
            if self.learning:
                self._backward(kept, d_features)
            then()
            return losses

        self.program = self.ops.compile(program)

    def __call__(
        self,
        x: np.ndarray,
        targets: np.ndarray,
        positions: np.ndarray | None = None,
        weight: float | np.ndarray = 1.0,
        seed: int = 0,
    ) -> Callable[[], np.ndarray]:
        """Calling the result waits for the losses. The gradient is that of sum(weight * losses)."""
        self.upload(x, positions, seed, weight=weight, targets=targets)
        return self.ops.fetch(self.program())


class OutputPrograms(Passes):
    """For a loss that the caller computes. `forward` gives the outputs, and `backward` takes `d_outputs` to dx.

    When learning, it holds one forward pass's activations until the next.
    """

    def __init__(self, network: Network, shape: tuple[int, int], learning: bool, carried: Carried) -> None:
        super().__init__(network, shape, learning, learning, "none", carried)
        saved: list[Any] = []

        def forward() -> Tensor:
            features, kept = self._forward()
            saved[:] = [(features, kept)] if learning else []
            return network.read_out(features)

        def backward() -> Tensor:
            features, kept = saved.pop()
            return self._backward(kept, network.read_out_backward(features, self.d_outputs))

        if learning:
            self.d_outputs = self.ops.zeros((shape[0] * shape[1], network.outputs), self.ops.dtype)
            self.forward, self.backward = self.ops.compile_halves(forward, backward)
        else:
            self.forward = self.ops.compile(forward)
