"""The text that `train.py` prints: an example of the data, and what the trained model writes."""

import itertools

import numpy as np

from mamba_rt.api.model import Model
from mamba_rt.checkpoint.tokenizer import with_bos
from mamba_rt.cli import terminal
from mamba_rt.data.batches import Split
from mamba_rt.data.mixture import Mixture
from mamba_rt.data.token_files import FIRST, FLAG_BITS, UNSCORED
from mamba_rt.data.whole import Index, WholeExamples
from mamba_rt.nn.lm import LanguageModel
from mamba_rt.training.objectives import Network
from mamba_rt.training.recipe import Recipe
from mamba_rt.training.text_data import Data
from mamba_rt.utils.errors import MambaError

PROMPT_TOKENS = 16  # taken from a text, if the closing sample has no prompt
SHOWN_TOKENS = 1 << 15
OPEN, CLOSE = "⟦", "⟧"


def print_example(recipe: Recipe, number: int) -> None:
    corpus = recipe.text.corpus(recipe.text.train, recipe.tokenizer)
    names = ["chosen", "rejected"] if recipe.config.dpo.beta else ["example"]
    index = Index.of(corpus, len(names))
    if not 1 <= number <= len(index):
        raise MambaError(f"there is no example {number}: {corpus.name} has {len(index):,}, counted from 1")
    example = index[number - 1 : number]
    for name, start, length, scored in zip(
        names, example.starts[0], example.lengths[0], example.scored[0], strict=True
    ):
        text = _marked(recipe, corpus.codes(start + np.arange(min(length, SHOWN_TOKENS))))
        counts = f"{length:,} tokens, of which the {scored:,} in {OPEN}{CLOSE} are learned"
        terminal.write(f"{name} {number}: {counts}\n{text}{' ...' if length > SHOWN_TOKENS else ''}\n")


def _marked(recipe: Recipe, codes: np.ndarray) -> str:
    decode = recipe.tokenizer.decoder() if recipe.tokenizer else lambda token: "" if token is None else f" {token} "
    pieces = []
    for is_scored, run in itertools.groupby(codes.tolist(), lambda code: not code & (FIRST | UNSCORED)):
        text = "".join(decode(code >> FLAG_BITS) for code in run)
        pieces.append(OPEN + text + CLOSE if is_scored else text)
    return "".join(pieces) + decode(None)


def prompt_of(recipe: Recipe, data: Data) -> list[int]:
    """For the closing sample: `sample.prompt`, or the start of a text, or the prompt of a held-out example."""
    text, vocabulary, tokenizer = recipe.config.sample.prompt, recipe.config.model.vocab_size, recipe.tokenizer
    ids = []
    if text and tokenizer and recipe.text.has_conversations:
        ids = tokenizer.encode(tokenizer.files.chat_template().render([{"role": "user", "content": text}])).tolist()
    elif text and tokenizer:
        ids = with_bos(tokenizer.encode(text), tokenizer.bos if recipe.config.data.bos and data.mark else None).tolist()
    if ids and max(ids) >= vocabulary:
        raise MambaError(f"'sample.prompt' has the token id {max(ids)}, but 'model.vocab_size' is {vocabulary}")
    return ids or _from_data(data)


def _from_data(data: Data) -> list[int]:
    train, val = (each.sources[0] if isinstance(each, Mixture) else each for each in (data.train, data.val))
    if isinstance(train, Split):
        return train.windows(np.array(0), PROMPT_TOKENS).tokens.tolist()
    source = val if isinstance(val, WholeExamples) else train
    assert isinstance(source, WholeExamples)
    codes = source.documents(0)[0]
    return (codes[: np.argmin(codes & (FIRST | UNSCORED))] >> FLAG_BITS).tolist()


def print_sample(recipe: Recipe, network: Network, prompt: list[int]) -> None:
    sample, tokenizer = recipe.config.sample, recipe.tokenizer
    if tokenizer and sample.max_tokens and isinstance(network, LanguageModel):
        model, seed = Model(network), recipe.config.seed
        [new] = model.generate([prompt], sample.max_tokens, sample.temperature, seed=seed, stop_ids=recipe.stop_ids)
        text = "".join(map(tokenizer.decoder(), [*prompt, *new, None]))
        terminal.write(f"\nsample:\n{text}\n")
