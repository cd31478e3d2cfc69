"""Times the drop-in beside mamba-ssm: one forward and one backward pass under bf16 autocast, and their peak memory.

    python benchmarks/pytorch.py                    # every row
    python benchmarks/pytorch.py mamba2-small scan  # some

Each measurement has a process of its own. mamba-ssm's is left out if it does not import; its first call of Mamba2 tunes
Triton kernels for a minute or more. The time is the wall's, so at the small sizes it is mostly the host's.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

# The module, its width, and the batch and the length. `scan` is selective_scan_fn with channels first, in 4 groups.
ROWS = {
    "mamba": ("Mamba", 768, 16, 2048),
    "mamba2": ("Mamba2", 768, 16, 2048),
    "mamba-small": ("Mamba", 128, 32, 96),
    "mamba2-small": ("Mamba2", 128, 32, 96),
    "scan": ("selective_scan_fn", 768, 32, 3136),
}
OURS, PEER = "mamba_rt.pytorch", "mamba_ssm"
GROUPS, STATE = 4, 16
WARM_UP, ROUNDS, WINDOW_SECONDS = 5, 5, 0.2


def workload(library: Any, row: str) -> Callable[[], None]:
    import torch

    name, width, batch, length = ROWS[row]

    def normal(*shape: int, dtype: Any = torch.bfloat16) -> Any:
        return torch.randn(shape, device="cuda", dtype=dtype)

    if name == "selective_scan_fn":
        u, delta, d_out = (normal(batch, width, length) for _ in range(3))
        b, c = (normal(batch, GROUPS, STATE, length) for _ in range(2))
        a, skip, bias = (normal(*shape, dtype=torch.float32) for shape in [(width, STATE), (width,), (width,)])
        leaves = [each.requires_grad_() for each in (u, delta, -a.exp(), b, c, skip, bias - 4)]

        def forward() -> Any:
            return library.selective_scan_fn(*leaves[:6], delta_bias=leaves[6], delta_softplus=True)
    else:
        module, d_out = getattr(library, name)(width, device="cuda"), normal(batch, length, width)
        leaves = [normal(batch, length, width, dtype=torch.float32).requires_grad_(), *module.parameters()]

        def forward() -> Any:
            return module(leaves[0])

    def both_passes() -> None:
        for leaf in leaves:
            leaf.grad = None
        with torch.autocast("cuda", torch.bfloat16):
            out = forward()
        out.backward(d_out)

    return both_passes


def measure(library_name: str, row: str) -> dict[str, Any]:
    import torch

    library = importlib.import_module(library_name)
    if library_name == PEER:
        importlib.import_module("causal_conv1d")  # without which mamba-ssm takes a slow path
    torch.manual_seed(0)
    work = workload(library, row)

    def seconds(calls: int) -> float:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            work()
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    first = seconds(1)
    calls = max(1, round(WINDOW_SECONDS / seconds(WARM_UP)))
    torch.cuda.reset_peak_memory_stats()
    median = statistics.median(seconds(calls) for _ in range(ROUNDS))
    peak = torch.cuda.max_memory_allocated()
    return {"ms": 1000 * median, "MiB": peak / 2**20, "first": first, "gpu": torch.cuda.get_device_name()}


def in_own_process(library: str, row: str, timeout: float) -> dict[str, Any] | None:
    command = [sys.executable, __file__, "--measure", library, row]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=timeout)
    except subprocess.TimeoutExpired:
        print(f"{row}: {library} took over {timeout:g} s", flush=True)
        return None
    if done.returncode:
        print(f"{row}: {library} failed\n{done.stderr[-2000:]}", flush=True)
        return None
    found = json.loads(done.stdout.splitlines()[-1])
    figures = f"{found['ms']:8.3f} ms {found['MiB']:8.1f} MiB   first call {found['first']:5.1f} s   {found['gpu']}"
    print(f"{row:13} {library:17} {figures}", flush=True)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--only", choices=[OURS, PEER], help="time one of the two")
    parser.add_argument("--timeout", type=float, default=240, help="seconds for each measurement")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}")
    if options.measure:
        print(json.dumps(measure(options.measure, options.rows[0])))
        return 0

    libraries = [OURS, PEER] if importlib.util.find_spec(PEER) else [OURS]
    failed = False
    for row in options.rows:
        found = [in_own_process(each, row, options.timeout) for each in ([options.only] if options.only else libraries)]
        if None in found:
            failed = True
        elif len(found) == 2:
            ours, peer = found
            ratios = f"{peer['ms'] / ours['ms']:.2f} times as fast, in {ours['MiB'] / peer['MiB']:.2f} of the memory"
            print(f"{row:13} {ratios}", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
