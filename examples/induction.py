"""Induction heads: the trigger appears twice, and the answer is the token that followed it the first time.

python examples/induction.py write induction.jsonl
python train.py configs/induction.yaml out=runs/induction
python examples/induction.py test runs/induction
"""

import json
import sys

import numpy as np

import mamba_rt

VOCABULARY, TRIGGER = 16, 0


def example(random: np.random.Generator, length: int) -> tuple[np.ndarray, int]:
    tokens, place = random.integers(1, VOCABULARY, length, np.uint8), random.integers(length - 2)
    tokens[[place, -1]] = TRIGGER
    return tokens, int(tokens[place + 1])


def write(path: str, count: int = 200_000, length: int = 256) -> None:
    """As characters whose bytes are the token ids."""
    random = np.random.default_rng(0)
    with open(path, "w") as file:
        for tokens, answer in (example(random, length) for _ in range(count)):
            print(json.dumps({"prompt": tokens.tobytes().decode(), "completion": chr(answer)}), file=file)


def test(folder: str, longest: int = 20) -> None:
    """On new examples, at lengths up to 2 ** longest."""
    model, random = mamba_rt.load(folder), np.random.default_rng(1)
    for power in range(6, longest + 1, 2):
        prompts, answers = zip(*(example(random, 2**power) for _ in range(256 if power <= 14 else 16)), strict=True)
        right = np.ravel(model.generate(prompts, max_new_tokens=1, temperature=0)) == answers
        print(f"length 2^{power}: {right.sum()} of {right.size} right", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("write", "test"):
        sys.exit(__doc__)
    {"write": write, "test": test}[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:]))
