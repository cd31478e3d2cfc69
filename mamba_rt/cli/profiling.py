"""Shows where a GPU program's time goes."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any


def table(timings: Iterable[tuple[Any, float]]) -> str:
    """A row for each kernel, slowest first, from the launches and seconds that `Program.profile` gives."""
    by_kernel = defaultdict(list)
    for launch, seconds in timings:
        by_kernel[launch.name].append(seconds)
    rows = sorted(by_kernel.items(), key=lambda row: -sum(row[1]))
    everything = [seconds for _, times in rows for seconds in times]
    rows.append(("total", everything))
    width = max(len(name) for name in ["kernel", *by_kernel])
    lines = [f"{'kernel':{width}}  launches         ms    us each   share"]
    for name, times in rows:
        spent, share = sum(times), sum(times) / sum(everything)
        lines.append(f"{name:{width}} {len(times):9} {spent * 1e3:10.3f} {spent / len(times) * 1e6:10.1f} {share:7.1%}")
    return "\n".join(lines)
