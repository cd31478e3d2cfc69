"""A model that starts from random weights learns, from rewards alone, to name the digit that a number has twice.

python examples/grpo.py [device]
"""

import statistics
import sys
import time

import numpy as np

import mamba_rt

STEPS, ASK = 300, 10  # the ids 0 to 9 are the digits


def reward(prompt, completion):
    return completion == [statistics.mode(prompt)]


def accuracy(model, prompts):
    return np.mean(list(map(reward, prompts, model.generate(prompts, 1, temperature=0))))


def rate(step):
    return 2e-3 * (1 - step / STEPS)


numbers = [f"{number:05}" for number in np.random.default_rng(0).permutation(100_000)]
problems = [[*map(int, digits), ASK] for digits in numbers if len(set(digits)) == 4]
held_out, prompts = problems[:500], problems[500:]

model = {
    "layers": "mamba2",
    "d_model": 64,
    "n_layer": 1,
    "vocab_size": 11,
    "tie_embeddings": False,
    "mamba2": {"d_state": 16, "headdim": 16},
}
trainer = mamba_rt.Trainer(model, *sys.argv[1:2])
print(f"before: {accuracy(trainer.model, held_out):.1%} of the held-out problems")

began = time.perf_counter()
for report in mamba_rt.grpo(trainer, prompts, reward, STEPS, prompts_per_step=32, max_new_tokens=1, lr=rate):
    if report.step % 20 == 0:
        print(f"step {report.step}: reward {report.reward:.2f}, after {time.perf_counter() - began:.0f} s", flush=True)
print(f"after: {accuracy(trainer.model, held_out):.1%} of the held-out problems")
