"""Gives `generate` and `Engine` the ends of a turn at which the server stops. A checkpoint may list only some."""

import json
from typing import NamedTuple

from moezoo.loaders.gguf.checkpoint import GgufCheckpoint
from moezoo.loaders.gguf.tokenizer import added_tokens
from moezoo.loaders.opening import Opened
from moezoo.text.dialects import find_dialect


class ChatTokens(NamedTuple):
    """All that decides the ends. A whole tokenizer would take longer to build than a converted model to load."""

    added: dict[str, int]
    template: str
    eos: str | None


def add_turn_ends(opened: Opened) -> None:
    """To the generation settings, after the checkpoint's own."""
    try:
        chat = _read(opened)
    except (ValueError, LookupError, TypeError, AttributeError):  # a damaged tokenizer stops only text
        return
    ends = sorted(chat.added[end] for end in find_dialect(chat.template, chat.added).end_tokens() if end in chat.added)
    own = opened.generation_config.eos_token_id
    if own is None and chat.eos in chat.added:
        ends.insert(0, chat.added[chat.eos])
    listed = [own] if isinstance(own, int) else list(own or ())
    if not set(ends) <= set(listed):
        opened.generation_config.eos_token_id = list(dict.fromkeys(listed + ends))


def _read(opened: Opened) -> ChatTokens:
    files = opened.side_files
    if not files and isinstance(opened.checkpoint, GgufCheckpoint):
        keys = opened.checkpoint.keys
        return ChatTokens(added_tokens(keys), str(keys.get("tokenizer.chat_template", "")), None)
    settings = json.loads(files["tokenizer_config.json"])
    added = {token["content"]: int(index) for index, token in settings.get("added_tokens_decoder", {}).items()}
    # Only that list is parsed, of a file of many megabytes.
    if rest := files.get("tokenizer.json", b"").partition(b'"added_tokens"')[2].lstrip(b": \t\r\n").decode():
        added |= {token["content"]: int(token["id"]) for token in json.JSONDecoder().raw_decode(rest)[0]}
    template = files.get("chat_template.jinja", b"").decode() or str(settings.get("chat_template") or "")
    eos = settings.get("eos_token")
    return ChatTokens(added, template, str(eos["content"] if isinstance(eos, dict) else eos))
