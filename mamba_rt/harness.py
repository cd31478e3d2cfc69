"""The model `mamba-rt` for lm-evaluation-harness. `python -m mamba_rt.harness` is its command with that added."""

import hashlib
import os
import random
from collections.abc import Sequence
from typing import Any

import numpy as np

from mamba_rt.api.model import Model, load, progress_bar
from mamba_rt.cli import plain_errors
from mamba_rt.cli.malloc import keep_freed_memory
from mamba_rt.engine.inference import BATCH_SIZE
from mamba_rt.engine.meter import Meter
from mamba_rt.utils.errors import MambaError

try:
    import lm_eval.models  # noqa: F401  (lists the harness's own models, which it does only while it knows none)
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ImportError:
    MISSING = "evaluation needs lm-eval 0.4.13 or later: pip install 'mamba-rt[eval]'"
    raise (SystemExit(f"error: {MISSING}") if __name__ == "__main__" else MambaError(MISSING)) from None

__all__ = ["HarnessModel"]

# What a task may set, beside its stop strings and its length.
DEFAULTS = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}


@register_model("mamba-rt")
class HarnessModel(TemplateLM):
    """`pretrained` is a loaded model, or what `load` takes along with `options`. No text is ever cut short."""

    def __init__(
        self,
        pretrained: Model | str | os.PathLike[str],
        device: str = "auto",
        batch_size: int | str = "auto",
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        self._model = pretrained if isinstance(pretrained, Model) else load(pretrained, device, **options)
        self._batch_size: Any = (max_batch_size or BATCH_SIZE) if str(batch_size).startswith("auto") else batch_size

    @property
    def eot_token_id(self) -> int:
        """Stands for an empty context, unless there is a BOS. A model that has no end of text gets a line end."""
        return (self._model.stop_ids or self._model.encode("\n"))[0]

    @property
    def prefix_token_id(self) -> int:
        bos = self._model._inference.bos
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        """The harness caches requests under this name when it applies a chat template."""
        facts = self._model._inference.tokenizer.fingerprint, self.chat_template(True)
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if chat_template not in (False, None, True, "default"):
            raise MambaError(f"only the default chat template can be applied, not {chat_template!r}")
        return self._model._inference.tokenizer.files.chat_template().source() if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        template = self._model._inference.tokenizer.files.chat_template()
        return template.render(chat_history) if add_generation_prompt else template.render_unfinished(chat_history)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._model.encode(string, bos=self._model._inference.adds_bos and add_special_tokens is not False)

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        opened = 0 if self._model._inference.bos is None else 1  # the tokens that are read but not scored
        texts = [self.tok_encode(request.args[0]) for request in requests]
        scores = self._score([(ids[:opened], ids[opened:]) for ids in texts], disable_tqdm)
        return self._cached("loglikelihood_rolling", [each.args for each in requests], [total for total, _ in scores])

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        """Seeds come from Python's generator, which the harness seeds."""
        model, wanted = self._model, [dict(normalize_gen_kwargs(request.args[1])) for request in requests]
        if unknown := {key for each in wanted for key in each} - {*DEFAULTS, "until", "max_gen_toks", "do_sample"}:
            raise MambaError(f"the task's generation setting {min(unknown)!r} is not supported")
        settings: dict[str, Any] = {
            name: [each.get(name, usual) for each in wanted] for name, usual in DEFAULTS.items()
        }
        texts = model.generate(
            [request.args[0] or model.decode([self.prefix_token_id]) for request in requests],
            max_new_tokens=[each["max_gen_toks"] for each in wanted],
            seed=[random.getrandbits(64) for _ in requests],
            stop=[[stop for stop in each["until"] if stop] for each in wanted],
            stop_ids=model.stop_ids,
            batch_size=self._batch_size,
            **settings,
        )
        return self._cached("generate_until", [request.args for request in requests], texts)

    def _loglikelihood_tokens(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        scores = self._score([(context, continuation) for _, context, continuation in requests], disable_tqdm)
        return self._cached("loglikelihood", [texts for texts, _, _ in requests], scores)

    def _score(self, pairs: Sequence[tuple[list[int], list[int]]], quiet: bool) -> list[tuple[float, bool]]:
        """Each continuation's log-probability after its context, and whether greedy decoding gives it."""
        inference = self._model._inference
        contexts = [context or [self.prefix_token_id] for context, _ in pairs]
        sequences = [inference.ids(start + pair[1], "a request") for start, pair in zip(contexts, pairs, strict=True)]
        with progress_bar(sum(map(len, sequences)) - len(sequences), not quiet) as bar:
            scores = inference.score(sequences, [None] * len(sequences), Meter(bar.update))
        results = []
        for context, ids, each in zip(contexts, sequences, scores, strict=True):
            continuation = slice(len(context) - 1, None)
            is_greedy = np.array_equal(each.likeliest[continuation], ids[len(context) :])
            results.append((float(each.logprobs[continuation].sum(dtype=np.float64)), is_greedy))
        return results

    def _cached(self, method: str, questions: Sequence[Any], answers: list[Any]) -> list[Any]:
        for question, answer in zip(questions, answers, strict=True):
            self.cache_hook.add_partial(method, question, answer)
        return answers


if __name__ == "__main__":
    keep_freed_memory()
    with plain_errors():
        cli_evaluate()
