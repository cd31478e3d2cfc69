"""Lets a model with random weights speculate as a trained one did, so that any size can be timed without its weights.

    python benchmarks/replay.py HuggingFaceTB/SmolLM2-135M-Instruct  # records replay.json again

The n-gram drafter searches the recorded text. The timed model always draws one token, and a draft is that token where
the guess was right. So it runs the same passes as the trained model would.
"""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mamba_rt import SamplingParams, load
from mamba_rt.engine.drafts import NgramDrafter
from mamba_rt.engine.request import Request

RECORDING = Path(__file__).with_suffix(".json")
RIGHT, WRONG = 3, 4
NOTICE = """The harbour office opens at seven. Boats under twelve metres pay at the window, and larger ones are billed \
by the month. Fuel is sold on the north pier until dusk, except on Sundays, when the pumps are serviced. Visitors may \
stay three nights on the outer pontoon. Anyone who leaves a boat for longer must hand a key to the harbour master, who \
moves it if a storm is forecast. Water is free, and electricity is metered at each berth. Showers are behind the \
chandlery, and take tokens from the machine by the door. Dogs must be kept on a lead, and children under ten must wear \
a life jacket on the pontoons. The gate is locked at midnight; ask for the code when you pay."""
PROMPTS = {  # and the temperature for each
    "repeating its prompt": (f"Notice:\n{NOTICE}\n\nThe same notice, with its spelling checked:\nThe harbour", 0),
    "new text": (f"{NOTICE}\n\nThat evening", 1),
}


class Text(NamedTuple):
    prompt: list[int]
    output: list[int]


class Replay(NgramDrafter):
    def __init__(self, text: Text) -> None:
        super().__init__()
        self._recorded, self._output = Request(np.array(text.prompt, np.int32), SamplingParams(), 0), text.output

    def following(self, request: Request, count: int) -> list[int]:
        done = len(request.output)
        self._recorded.output = self._output[:done]
        guesses = zip(super().following(self._recorded, count), self._output[done : done + count], strict=False)
        return [RIGHT if guess == token else WRONG for guess, token in guesses]


class Fixed(NgramDrafter):
    """Always has a guess."""

    def __init__(self, token: int) -> None:
        super().__init__()
        self._token = token

    def following(self, request: Request, count: int) -> list[int]:
        return [self._token] * count


def recorded() -> dict[str, Text]:
    return {name: Text(*ids) for name, ids in json.loads(RECORDING.read_text())["texts"].items()}


def record(name: str) -> None:
    model, texts = load(name), {}
    for title, (text, temperature) in PROMPTS.items():
        prompt = model.encode(text, bos=True)
        (output,) = model.generate([prompt], len(model.encode(NOTICE)), temperature, seed=1)
        print(f"{title}: {model.decode(output)}\n")
        texts[title] = Text(prompt, output)
    RECORDING.write_text(json.dumps({"model": name, "texts": texts}) + "\n")


if __name__ == "__main__":
    record(*sys.argv[1:])
