"""Reads a document once, keeps its state in a file, and continues it in several ways.

python examples/question_a_document.py runs/quickstart README.md readme.state
"""

import sys
from pathlib import Path

import mamba_rt

if len(sys.argv) != 4:
    sys.exit(__doc__)
folder, document, saved = sys.argv[1:]
model = mamba_rt.load(folder)
if not Path(saved).exists():
    model.read([Path(document).read_text(encoding="utf-8")], progress=True).save(saved)
state = mamba_rt.State.load(saved)

questions = ["\nIn short, ", "\nFor example, ", "\nHowever, "]
answers = model.generate(questions, max_new_tokens=40, temperature=0, state=state.fork(len(questions)))
for question, answer in zip(questions, answers, strict=True):
    print(ascii(question + answer))
