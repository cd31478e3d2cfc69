"""What fine-tuning may change about a tokenizer: it can get more tokens, and another chat template."""

import copy
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mamba_rt.checkpoint.hub import open_folder
from mamba_rt.checkpoint.tokenizer import JsonTokenizer, Tokenizer
from mamba_rt.checkpoint.tokenizer_files import TEMPLATE, TokenizerFiles
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame

# For a model that has never seen a conversation. It needs no new token.
PLAIN = """\
{{- bos_token if bos_token != eos_token -}}
{%- for message in messages -%}
{{- message.role | capitalize }}: {{ message.content | trim }}
{{- eos_token if message.role == "assistant" }}{{ "\\n\\n" -}}
{%- endfor -%}
{{- "Assistant:" if add_generation_prompt -}}
"""
FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def with_tokens(tokenizer: Tokenizer, texts: Sequence[str]) -> Tokenizer:
    """Each text that is not yet one token gets the next id."""
    if not (new := [text for text in dict.fromkeys(texts) if len(tokenizer.encode(text)) != 1]):
        return tokenizer
    return JsonTokenizer(definition_with(tokenizer, new), tokenizer.files)


def definition_with(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[str, Any]:
    """Its tokenizer.json, with each text as a special token of the next id."""
    added = [{"id": token, "content": text, **FLAGS} for token, text in enumerate(texts, tokenizer.vocab_size)]
    definition = tokenizer.definition()
    return definition | {"added_tokens": (definition.get("added_tokens") or []) + added}


def with_chat_template(tokenizer: Tokenizer, name: str) -> Tokenizer:
    """`plain`, a Jinja file, or the folder or Hugging Face name of a model whose template it is."""
    path = Path(os.path.expanduser(name))
    if name == "plain":
        donor = TokenizerFiles(copied={TEMPLATE: PLAIN.encode()})
    elif os.path.isfile(path) or path.suffix == ".jinja":
        with blame(path):
            donor = TokenizerFiles(copied={TEMPLATE: path.read_bytes()})
    else:
        try:
            donor = TokenizerFiles.read(open_folder(name))
        except MambaError as error:
            raise MambaError(f"a chat template is 'plain', a Jinja file or a model's, and {error}") from None
    if not (sources := donor.chat_template().sources):
        raise MambaError(f"{name!r} has no chat template")

    settings = {key: value for key, value in tokenizer.files.settings.items() if key != "chat_template"}
    copied = {key: value for key, value in tokenizer.files.copied.items() if key != TEMPLATE}
    if sources.keys() == {"default"}:
        copied[TEMPLATE] = sources["default"].encode()
    else:
        settings["chat_template"] = [{"name": key, "template": source} for key, source in sources.items()]
    if tokenizer.end_of_text is not None:  # the saved tokenizer names it, so the template must see it in training too
        settings["eos_token"] = tokenizer.decoder()(tokenizer.end_of_text)
    changed = copy.copy(tokenizer)
    changed.files = TokenizerFiles(settings, copied)
    return changed
