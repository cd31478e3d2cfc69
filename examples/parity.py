"""Parity: is the number of ones odd? Mamba-3's state can turn by half a circle for each, and Mamba-2's cannot.

python examples/parity.py write parity.jsonl
python train.py configs/parity.yaml out=runs/parity
python examples/parity.py test runs/parity
"""

import json
import sys

import numpy as np

import mamba_rt


def example(random: np.random.Generator, length: int) -> dict[str, str]:
    bits = (random.integers(2, size=length, dtype=np.uint8) + ord("0")).tobytes().decode()
    return {"prompt": f"{bits}=", "completion": str(bits.count("1") % 2)}


def write(path: str, count: int = 200_000, longest: int = 160) -> None:
    """Lengths are log-uniform: the many short examples do the work of a curriculum."""
    random = np.random.default_rng(0)
    with open(path, "w") as file:
        for length in ((longest + 1) ** random.random(count)).astype(int):
            print(json.dumps(example(random, length)), file=file)


def test(folder: str, count: int = 1024) -> None:
    """On new examples. Chance is one half."""
    model, random = mamba_rt.load(folder), np.random.default_rng(1)
    for length in (40, 160, 256):
        examples = [example(random, length) for _ in range(count)]
        answers = model.generate([each["prompt"] for each in examples], max_new_tokens=1, temperature=0)
        right = sum(answer == each["completion"] for answer, each in zip(answers, examples, strict=True))
        print(f"length {length}: {right} of {count} right", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("write", "test"):
        sys.exit(__doc__)
    {"write": write, "test": test}[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:]))
