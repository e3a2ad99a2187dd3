"""The tokenizer, the chat template and the special ids that a GGUF file's keys describe."""

from typing import Any

import numpy as np
from tokenizers import AddedToken, Tokenizer, processors
from transformers import PreTrainedTokenizerFast

from moezoo.loaders import bpe
from moezoo.loaders.gguf.header import Strings, Value
from moezoo.models.family import gguf_families
from moezoo.models.split_rules import COMMON_RULES, PIECE_KINDS, PieceKind, SplitRule

NORMAL, UNKNOWN, SPECIAL, ADDED, UNUSED = 1, 2, 3, 4, 5  # of the tokens' types
UNSUPPORTED = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")  # changes to the text

Tokens = list[tuple[str, int]]  # each one's spelling and type, by id


def token_id(keys: dict[str, Value], role: str) -> int | None:
    value = keys.get(f"tokenizer.ggml.{role}_token_id")
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def special_ids(keys: dict[str, Value], end_tokens: tuple[str, ...]) -> dict[str, Any]:
    ends = [token_id(keys, role) for role in ("eos", "eot", "eom")]
    tokens = keys.get("tokenizer.ggml.tokens")
    if end_tokens and isinstance(tokens, Strings):
        ends += [index for index, token in enumerate(tokens.read()) if token in end_tokens]
    listed = list(dict.fromkeys(end for end in ends if end is not None))
    return dict(
        bos_token_id=token_id(keys, "bos"),
        pad_token_id=token_id(keys, "padding"),
        eos_token_id=listed[0] if len(listed) == 1 else listed or None,
    )


def split_rules(keys: dict[str, Value]) -> dict[str, SplitRule]:
    """A model may borrow another family's tokenizer, but its own family has the last word."""
    rules = {name: rule for gguf, _ in gguf_families().values() for name, rule in gguf.split_rules.items()}
    own = gguf_families().get(str(keys["general.architecture"]))
    return rules | COMMON_RULES | dict(own[0].split_rules if own else {})


def added_tokens(keys: dict[str, Value]) -> dict[str, int]:
    return _ids(_typed_tokens(keys), SPECIAL, ADDED)


def has_tokenizer(keys: dict[str, Value]) -> bool:
    kind, rule = _kind_and_rule(keys)
    return kind in PIECE_KINDS or (kind == "gpt2" and rule in split_rules(keys))


def build_tokenizer(keys: dict[str, Value]) -> PreTrainedTokenizerFast:
    kind, rule = _kind_and_rule(keys)
    if not has_tokenizer(keys):
        raise ValueError(
            f"its tokenizer is {kind!r} with the rule {rule!r}; moezoo knows {', '.join(map(repr, PIECE_KINDS))}, "
            f"and 'gpt2' with {', '.join(split_rules(keys))}"
        )
    for name in UNSUPPORTED:
        if _flag(keys, name, False):
            raise ValueError(f"its tokenizer sets tokenizer.ggml.{name}, which moezoo does not support")
    tokens = _typed_tokens(keys)
    vocabulary = {token: index for index, (token, type) in enumerate(tokens) if type != UNUSED}
    if kind in PIECE_KINDS:
        core = _over_characters(keys, tokens, vocabulary, PIECE_KINDS[kind])
    else:
        core = _over_bytes(keys, tokens, vocabulary, split_rules(keys)[rule])
    whole = [(token, type != ADDED) for token, type in tokens if type in (UNKNOWN, SPECIAL, ADDED)]
    core.add_tokens([AddedToken(token, special=is_special, normalized=False) for token, is_special in whole])
    named = _named_tokens(keys, tokens)
    if _flag(keys, "add_bos_token", kind in PIECE_KINDS) and "bos_token" in named:
        opening = dict(id="opening", ids=[token_id(keys, "bos")], tokens=[named["bos_token"]])
        core.post_processor = processors.TemplateProcessing("opening $A", "opening $A $B:1", [opening])
    template = keys.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template if isinstance(template, str) else None,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        **named,
    )


def _over_bytes(keys: dict[str, Value], tokens: Tokens, vocabulary: dict[str, int], rule: SplitRule) -> Tokenizer:
    merges = bpe.ranked_merges(_ids(tokens, NORMAL)) if rule.ranked else _listed_merges(keys, vocabulary)
    return bpe.over_bytes(vocabulary, merges, rule._replace(nfc=_flag(keys, "normalizer.nfc", rule.nfc)))


def _over_characters(keys: dict[str, Value], tokens: Tokens, vocabulary: dict[str, int], kind: PieceKind) -> Tokenizer:
    merges = bpe.scored_merges(_scores(keys, tokens)) if kind.scored else _listed_merges(keys, vocabulary)
    unknown = next(iter(_ids(tokens, UNKNOWN)), None)
    prefix = str(keys.get("tokenizer.ggml.metaspace.prepend_scheme", "first"))
    if prefix not in ("never", "first", "always"):
        raise ValueError(f"tokenizer.ggml.metaspace.prepend_scheme must be never, first or always, not {prefix!r:.60}")
    has_prefix = _flag(keys, "add_space_prefix", kind.space_prefix)
    return bpe.over_characters(vocabulary, merges, unknown, prefix if has_prefix else "never")


def _listed_merges(keys: dict[str, Value], vocabulary: dict[str, int]) -> bpe.Merges:
    merges = [merge.partition(" ")[::2] for merge in _strings(keys, "merges")]
    for merge in merges:
        if "".join(merge) not in vocabulary:  # the library would panic
            raise ValueError(f"its tokenizer merges {merge!r:.80} into no token")
    return merges


def _scores(keys: dict[str, Value], tokens: Tokens) -> dict[str, float]:
    """Of the tokens that merges make."""
    listed, ids = _numbers(keys, "scores", len(tokens)), _ids(tokens, NORMAL)
    scores = {token: listed[index] for token, index in ids.items()}
    if len(set(scores.values())) > 1:
        return scores
    # Converting a tokenizer.json loses the scores. They fall as the ids rise, but runs of spaces come last.
    return {token: -index if token.strip(bpe.SPACE) else -len(tokens) for token, index in ids.items()}


def _named_tokens(keys: dict[str, Value], tokens: Tokens) -> dict[str, str]:
    named = {}
    for name, role in dict(bos_token="bos", eos_token="eos", pad_token="padding", unk_token="unknown").items():
        if (index := token_id(keys, role)) is None:
            continue
        if index >= len(tokens):
            raise ValueError(f"tokenizer.ggml.{role}_token_id is {index:,}, but there are {len(tokens):,} tokens")
        token, type = tokens[index]
        if type != UNUSED and (role != "unknown" or type != NORMAL):  # to name a token is to make it special
            named[name] = token
    return named


def _kind_and_rule(keys: dict[str, Value]) -> tuple[str, str]:
    return str(keys.get("tokenizer.ggml.model")), str(keys.get("tokenizer.ggml.pre"))


def _typed_tokens(keys: dict[str, Value]) -> Tokens:
    tokens = _strings(keys, "tokens")
    return list(zip(tokens, map(int, _numbers(keys, "token_type", len(tokens))), strict=True))


def _ids(tokens: Tokens, *types: int) -> dict[str, int]:
    return {token: index for index, (token, type) in enumerate(tokens) if type in types}


def _flag(keys: dict[str, Value], name: str, default: bool) -> bool:
    value = keys.get(f"tokenizer.ggml.{name}", default)
    if not isinstance(value, bool):
        raise ValueError(f"tokenizer.ggml.{name} must be true or false, not {value!r:.60}")
    return value


def _numbers(keys: dict[str, Value], name: str, count: int) -> list[float]:
    value = keys[f"tokenizer.ggml.{name}"]
    if not isinstance(value, np.ndarray) or len(value) != count or not np.isfinite(value).all():
        raise ValueError(f"tokenizer.ggml.{name} must have a number for each of the {count:,} tokens")
    return value.tolist()


def _strings(keys: dict[str, Value], name: str) -> list[str]:
    value = keys[f"tokenizer.ggml.{name}"]
    if not isinstance(value, Strings):
        raise ValueError(f"tokenizer.ggml.{name} is no array of strings")
    return value.read()
