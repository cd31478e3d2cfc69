"""Draws docs/speed.svg from the first table of docs/performance.md. Needs the `plot` extra."""

import itertools
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"


def ratios() -> dict[str, float]:
    """Ours over the peer's tokens/s, for each row that has both."""
    lines = itertools.dropwhile(lambda line: line[:1] != "|", (DOCS / "performance.md").read_text().splitlines())
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in itertools.takewhile(bool, lines)][2:]
    figures = {f"{row[0]}, {row[1]}".replace("`", ""): [cell.replace(",", "") for cell in row[2:4]] for row in rows}
    return {name: int(ours) / int(peer) for name, (ours, peer) in figures.items() if peer.isdecimal()}


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mamba-rt"})
    shown = {name: ratio for name, ratio in ratios().items() if "tiny" not in name}  # that one is off the scale
    figure, axes = plt.subplots(figsize=(8, 0.3 * len(shown) + 1), layout="constrained")
    axes.bar_label(axes.barh(list(shown), list(shown.values())), fmt=" %.2f")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("tokens/s on an H100, as a multiple of mamba-ssm's")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
