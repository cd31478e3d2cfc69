"""Finds races between a program's launches when it is recorded.

With programmatic dependent launch (PDL), a kernel starts while any of those before it may still run. A GEMM with few
rows uses that time to load its second operand, so no earlier launch of the program may write that operand.
"""

from collections import defaultdict
from collections.abc import Sequence

from mamba_rt.backends.cuda.device import Launch, Work
from mamba_rt.backends.cuda.tensor import Buffer


def check_early_loads(launches: Sequence[Work]) -> None:
    writers: defaultdict[Buffer, dict[tuple[int, int], str]] = defaultdict(dict)  # by their first and last byte
    for launch in launches:
        for loaded in launch.early_loads if isinstance(launch, Launch) else ():
            for (start, end), writer in writers[loaded.buffer].items():
                if start < loaded.offset + loaded.span and loaded.offset < end:
                    raise RuntimeError(f"{launch.name} loads a matrix early that {writer} may still be writing")
        for tensor in launch.written():
            writers[tensor.buffer][tensor.offset, tensor.offset + tensor.span] = launch.name
