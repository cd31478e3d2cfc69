"""What lies beside a `tokenizer.json`: its settings, its chat template, and files that only other programs read."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mamba_rt.checkpoint.chat_template import ChatTemplate
from mamba_rt.checkpoint.hub import Folder
from mamba_rt.utils.errors import MambaError
from mamba_rt.utils.files import blame, parse_json, read_json, write_json

SETTINGS, SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE, TOOL_TEMPLATE = "chat_template.jinja", "additional_chat_templates/tool_use.jinja"
COPIED = TEMPLATE, SPECIAL_TOKENS, "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"
NAMES = "tokenizer.json", SETTINGS, TOOL_TEMPLATE, *COPIED
PLAIN_SETTINGS = {"tokenizer_class": "PreTrainedTokenizerFast"}  # has transformers take a tokenizer.json as it is


@dataclass(frozen=True)
class TokenizerFiles:
    settings: dict[str, Any] = field(default_factory=dict)  # the keys of tokenizer_config.json
    copied: Mapping[str, bytes] = field(default_factory=dict)  # by the file's name

    @classmethod
    def read(cls, folder: Folder) -> "TokenizerFiles":
        settings = read_json(path) if (path := folder(SETTINGS)) else {}
        copied = {name: _bytes_of(path) for name in COPIED if (path := folder(name))}
        if TEMPLATE in copied and (path := folder(TOOL_TEMPLATE)):  # as a list, they need no subfolder when saved
            named = {"default": copied.pop(TEMPLATE), "tool_use": _bytes_of(path)}
            settings["chat_template"] = [{"name": name, "template": _text(data)} for name, data in named.items()]
        return cls(settings, copied)

    def save(self, folder: Path, **settings: Any) -> None:
        write_json(folder / SETTINGS, PLAIN_SETTINGS | self.settings | settings)
        for name, data in self.copied.items():
            (folder / name).write_bytes(data)

    def chat_template(self) -> ChatTemplate:
        """As in transformers, a file of its own overrules the settings."""
        declared = _text(self.copied[TEMPLATE]) if TEMPLATE in self.copied else self.settings.get("chat_template")
        with blame(Path(SPECIAL_TOKENS)):
            older = parse_json(self.copied.get(SPECIAL_TOKENS, b"{}"))
        tokens = {
            name: text
            for name, value in (*older.items(), *self.settings.items())
            if name.endswith("_token") and (text := token_text(value)) is not None
        }
        return ChatTemplate(_by_name(declared), tokens)


def token_text(declared: Any) -> str | None:
    """Settings give a special token as its text, or as a mapping with that as its `content`."""
    text = declared.get("content") if isinstance(declared, dict) else declared
    return text if isinstance(text, str) else None


def _by_name(declared: Any) -> dict[str, str]:
    if not declared:
        return {}
    named = {}
    for each in declared if isinstance(declared, list) else [{"name": "default", "template": declared}]:
        match each:
            case {"name": str(name), "template": str(source)}:
                named[name] = source
            case _:
                raise MambaError(f"{SETTINGS}: 'chat_template' must be text, or a list with 'name' and 'template'")
    return named


def _bytes_of(path: Path) -> bytes:
    with blame(path):
        return path.read_bytes()


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise MambaError("the chat template's file is not UTF-8") from None
