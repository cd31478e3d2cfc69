"""Helpers for tests of the public engine."""

from unittest import mock

import numpy as np

from mamba_rt import Engine
from mamba_rt.engine.loop import Loop


def new_engine(model, *arguments, **options):
    """It makes only the programs that it comes to use, since a test cannot afford them all."""
    with mock.patch.object(Loop, "warm"):
        return Engine(model, *arguments, **options)


def gather(results, outputs):
    """Joins each request's outputs into one."""
    for output in outputs:
        if (whole := results.setdefault(output.request_id, output)) is output:
            continue
        assert whole.finish is None
        whole.finish, whole.error = output.finish, output.error
        for name in ("ids", "text", "logprobs", "top_logprobs"):
            if getattr(output, name):
                setattr(whole, name, getattr(whole, name) + getattr(output, name))


def drain(engine):
    results = {}
    while engine.busy:
        gather(results, engine.step())
    return results


class Allowing:
    """A constraint from a function of the output so far, which lists the ids that may follow."""

    def __init__(self, following):
        self.following, self.output = following, []

    def allowed(self):
        return np.packbits(np.isin(np.arange(64), self.following(self.output)), bitorder="little")

    def advance(self, token):
        self.output.append(token)
