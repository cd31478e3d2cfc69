"""Draws the charts of docs/performance.md, from its first table and from learning.jsonl. Needs the `plot` extra."""

import itertools
import json
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent.parent / "docs"
CURVES = Path(__file__).with_name("learning.jsonl")  # as learning.py printed them, for these runs:
RUNS = "AdamW, cosine", "AdamW, linear decay", "Muon, linear decay", "AdamW, cosine, fp8"


def ratios() -> dict[str, float]:
    """Ours over the peer's tokens/s, for each row that has both."""
    lines = itertools.dropwhile(lambda line: line[:1] != "|", (DOCS / "performance.md").read_text().splitlines())
    rows = [[cell.strip() for cell in line.split("|")[1:]] for line in itertools.takewhile(bool, lines)][2:]
    figures = {f"{row[0]}, {row[1]}".replace("`", ""): [cell.replace(",", "") for cell in row[2:4]] for row in rows}
    return {name: int(ours) / int(peer) for name, (ours, peer) in figures.items() if peer.isdecimal()}


def draw_speed() -> None:
    shown = {name: ratio for name, ratio in ratios().items() if "tiny" not in name}  # that one is off the scale
    _, axes = plt.subplots(figsize=(8, 0.3 * len(shown) + 1))
    axes.bar_label(axes.barh(list(shown), list(shown.values())), fmt=" %.2f")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set_xlabel("tokens/s on an H100, as a multiple of mamba-ssm's")


def draw_learning() -> None:
    _, axes = plt.subplots(figsize=(8, 4))
    for name, line in zip(RUNS, CURVES.read_text().splitlines(), strict=True):
        axes.plot(*zip(*json.loads(line)["curve"], strict=True), marker=".", label=name)
    axes.set(xlabel="seconds of training on an H200", ylabel="validation loss, nats per token", ylim=(2.9, 4.5))
    axes.legend(frameon=False)


if __name__ == "__main__":
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "mamba-rt", "figure.constrained_layout.use": True})
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    for name, draw in ("speed", draw_speed), ("learning", draw_learning):
        draw()
        plt.savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})
