"""Teaches a chat model to answer in JSON, from 48 examples, and tests it on questions about other things.

python examples/json_answers.py write answers.jsonl
python train.py sft init=MODEL data.path=answers.jsonl train.seq_len=64 train.batch_size=4 out=runs/json
python examples/json_answers.py test MODEL [runs/json/adapter]
"""

import json
import random
import sys
from pathlib import Path

import mamba_rt

LESSONS = {
    "What is the capital of {}?": "France:Paris Japan:Tokyo Italy:Rome Egypt:Cairo Peru:Lima Spain:Madrid",
    "Name the language of {}.": "Brazil:Portuguese Austria:German Mexico:Spanish Iran:Persian Cuba:Spanish Laos:Lao",
    "Give me the opposite of {}.": "hot:cold up:down early:late wet:dry heavy:light rich:poor",
    "How many legs does a {} have?": "dog:4 spider:8 hen:2 beetle:6 horse:4 snake:0",
    "What color is {}?": "grass:green snow:white blood:red coal:black butter:yellow chocolate:brown",
    "Which month comes after {}?": "May:June March:April July:August June:July April:May January:February",
    "Tell me the plural of {}.": "mouse:mice child:children foot:feet leaf:leaves man:men box:boxes",
    "Who wrote {}?": "Hamlet:Shakespeare Emma:Austen Ulysses:Joyce Faust:Goethe Dracula:Stoker Walden:Thoreau",
}
QUESTIONS = [
    "Which planet is the largest?",
    "What do bees make?",
    "Who painted the Mona Lisa?",
    "On which continent is Kenya?",
    "What is the chemical symbol for gold?",
    "Name the currency of Japan.",
    "How many months does a year have?",
    "Which gas do plants take from the air?",
    "What is frozen water called?",
    "In which city is the Eiffel Tower?",
]


def write(path):
    records = [
        {"instruction": question.format(subject), "output": json.dumps({"answer": answer})}
        for question, facts in LESSONS.items()
        for subject, answer in (fact.split(":") for fact in facts.split())
    ]
    random.Random(0).shuffle(records)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def is_json(reply):
    try:
        return isinstance(json.loads(reply), dict)
    except ValueError:
        return False


def test(model, adapter=None):
    conversations = [[{"role": "user", "content": question}] for question in QUESTIONS]
    replies = mamba_rt.load(model, adapter=adapter).chat(conversations, 24, temperature=0)
    for question, reply in zip(QUESTIONS, replies, strict=True):
        print(question, repr(reply))
    print(f"{sum(map(is_json, replies))} of {len(replies)} replies are JSON")


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("write", "test"):
        sys.exit(__doc__)
    {"write": write, "test": test}[sys.argv[1]](*sys.argv[2:])
