"""Sums of partial gradients share launches, but never pass a launch that depends on them."""

import numpy as np

from backends import backend, tensor


def test_sums_share_a_launch_until_a_result_is_needed():
    ops, random = backend("emulator-f32"), np.random.default_rng(0)
    values = [random.integers(-9, 9, shape).astype(float) for shape in [(70, 24), (3, 40_000), (5, 24)]]
    parts = [tensor(ops, each, ops.wide) for each in values]
    first, second = ops.zeros((1, 24), ops.wide), ops.zeros((1, 40_000), ops.wide)

    def sums():
        ops.add_rows(first, parts[0])
        ops.add_rows(second, parts[1])
        ops.add_rows(first, parts[2])
        return ops.scaled_sum(2, first)

    program = ops.compile(sums)
    doubled = ops.read(program())
    assert [launch.name for launch in program.launches] == ["add_rows", "add_rows", "scaled_sum"]
    np.testing.assert_array_equal(doubled[0], 2 * (values[0].sum(0) + values[2].sum(0)))
    np.testing.assert_array_equal(ops.read(second)[0], values[1].sum(0))
