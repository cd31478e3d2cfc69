"""Continues several prompts at once, each with settings of its own.

python examples/stream.py runs/quickstart
"""

import sys

import mamba_rt

if len(sys.argv) != 2:
    sys.exit(__doc__)
model = mamba_rt.load(sys.argv[1])
prompts = ["def ", "class ", "import "]
texts, totals = [""] * len(prompts), [0.0] * len(prompts)

pieces = model.stream(prompts, max_new_tokens=[60, 40, 20], temperature=[0, 0.7, 1], seed=1, stop="\n", logprobs=True)
for piece in pieces:
    index = piece.index
    texts[index] += piece.text
    totals[index] += sum(piece.logprobs)
    if piece.finish:
        print(f"{prompts[index] + texts[index]!a} ({piece.finish}, log-probability {totals[index]:.1f})")
