"""A fast tokenizer from tiktoken.model and tokenizer_config.json, without the code that is published with them."""

import json
from base64 import b64decode
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from moezoo.loaders import bpe
from moezoo.models.split_rules import TIKTOKEN_RULES, TiktokenRule

RANKS = "tiktoken.model"
SETTINGS = "tokenizer_config.json"
ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")
KEPT_SETTINGS = ("chat_template", "model_max_length", "padding_side", "truncation_side")


def has_rule(files: dict[str, bytes]) -> bool:
    return SETTINGS in files and str(_settings(files).get("tokenizer_class")) in TIKTOKEN_RULES


def build_tokenizer(files: dict[str, bytes]) -> PreTrainedTokenizerFast:
    if not has_rule(files):
        raise ValueError(f"{RANKS} needs a {SETTINGS} whose tokenizer_class is {' or '.join(TIKTOKEN_RULES)}")
    settings = _settings(files)
    rule = TIKTOKEN_RULES[settings["tokenizer_class"]]
    ranks = _ranks(files[RANKS])
    controls = _controls(settings, rule, len(ranks))
    names = {token.content for token in controls}
    if len(names - ranks.keys()) < len(controls):
        raise ValueError(f"{SETTINGS} gives an added token the spelling of another token")
    core = bpe.over_bytes(ranks, bpe.ranked_merges(ranks), rule.split)
    core.add_tokens(controls)
    named = {role: _content(settings[role]) for role in ROLES if settings.get(role) is not None}
    for role, token in named.items():
        if token not in names:
            raise ValueError(f"the {role} in {SETTINGS}, {token!r:.60}, is not in its added_tokens_decoder")
    options = {name: settings[name] for name in KEPT_SETTINGS if settings.get(name) is not None}
    if "chat_template.jinja" in files:
        options["chat_template"] = files["chat_template.jinja"].decode()
    return PreTrainedTokenizerFast(tokenizer_object=core, clean_up_tokenization_spaces=False, **named, **options)


def _settings(files: dict[str, bytes]) -> dict[str, Any]:
    try:
        settings = json.loads(files[SETTINGS])
    except ValueError as error:
        raise ValueError(f"{SETTINGS} is not valid JSON ({error})") from error
    if not isinstance(settings, dict):
        raise ValueError(f"{SETTINGS} must hold a JSON object")
    return settings


def _ranks(data: bytes) -> dict[str, int]:
    """Each line has a token's bytes in base 64, and its id."""
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{RANKS} is a Git LFS pointer, not the file itself; run `git lfs pull` in that folder")
    alphabet = bytes_to_unicode()
    lines = data.strip().splitlines()
    ranks = {}
    for number, line in enumerate(lines, 1):
        try:
            token, rank = line.split()
            ranks[b64decode(token, validate=True).decode("latin-1").translate(alphabet)] = int(rank)
        except ValueError:
            raise ValueError(f"line {number} of {RANKS} is not a token and its id; download it again") from None
    if sorted(ranks.values()) != list(range(len(lines))):
        raise ValueError(f"{RANKS} repeats a token or skips an id; download it again")
    if not ranks.keys() >= set(alphabet.values()):
        raise ValueError(f"{RANKS} does not have a token for each byte; download it again")
    return ranks


def _controls(settings: dict[str, Any], rule: TiktokenRule, first: int) -> list[AddedToken]:
    """The tokens of all the reserved ids, in order."""
    listed = settings.get("added_tokens_decoder")
    if not isinstance(listed, dict) or not all(isinstance(entry, dict) for entry in listed.values()):
        raise ValueError(f"{SETTINGS} must list its tokens by id in added_tokens_decoder")
    reserved = range(first, first + rule.reserved)
    entries = {str(index): dict(content=rule.unnamed.format(index), special=True) for index in reserved}
    if stray := sorted(listed.keys() - entries.keys()):
        raise ValueError(
            f"{SETTINGS} adds the id {stray[0]:.20}, which is not among the {rule.reserved} after the {first:,} "
            f"tokens of {RANKS}; download both again"
        )
    also_special = {_content(token) for token in settings.get("additional_special_tokens") or ()}
    tokens = [(_content(entry), entry.get("special") is True) for entry in (entries | listed).values()]
    return [AddedToken(text, special=special or text in also_special, normalized=False) for text, special in tokens]


def _content(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    if not isinstance(text, str) or not text:
        raise ValueError(f"{SETTINGS} has {token!r:.60} where a token should be")
    return text
