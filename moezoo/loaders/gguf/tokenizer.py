"""The tokenizer, the chat template and the special ids that a GGUF file's keys describe."""

from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from moezoo.loaders.gguf.header import Strings, Value
from moezoo.models.family import gguf_families
from moezoo.models.split_rules import COMMON_RULES, SplitRule

SPECIAL, ADDED, UNUSED = 3, 4, 5  # of the tokens' types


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
    types = zip(_strings(keys, "tokens"), np.asarray(keys["tokenizer.ggml.token_type"]).tolist(), strict=True)
    return {token: index for index, (token, type) in enumerate(types) if type in (SPECIAL, ADDED)}


def has_tokenizer(keys: dict[str, Value]) -> bool:
    rule = keys.get("tokenizer.ggml.pre")
    return isinstance(rule, str) and rule in split_rules(keys)


def build_tokenizer(keys: dict[str, Value]) -> PreTrainedTokenizerFast:
    kind, rule = (str(keys.get(f"tokenizer.ggml.{name}")) for name in ("model", "pre"))
    rules = split_rules(keys)
    if kind != "gpt2" or rule not in rules:
        raise ValueError(f"its tokenizer is {kind!r} with the rule {rule!r}; moezoo knows {', '.join(rules)}")
    pattern, then_gpt2, ignore_merges = rules[rule]
    tokens = _strings(keys, "tokens")
    types = list(zip(tokens, np.asarray(keys["tokenizer.ggml.token_type"]).tolist(), strict=True))
    vocabulary = {token: index for index, (token, type) in enumerate(types) if type != UNUSED}
    merges = [merge.partition(" ")[::2] for merge in _strings(keys, "merges")]
    for merge in merges:
        if "".join(merge) not in vocabulary:  # the library would panic
            raise ValueError(f"its tokenizer merges {merge!r:.80} into no token")
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    bytes_as_text = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2)
    words = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    core.pre_tokenizer = pre_tokenizers.Sequence([*words, bytes_as_text])
    core.decoder = decoders.ByteLevel()
    whole = [(token, type == SPECIAL) for token, type in types if type in (SPECIAL, ADDED)]
    core.add_tokens([AddedToken(token, special=is_special, normalized=False) for token, is_special in whole])
    ids = {name: token_id(keys, role) for name, role in dict(bos="bos", eos="eos", pad="padding").items()}
    named = {name: tokens[index] for name, index in ids.items() if index is not None and tokens[index] in vocabulary}
    if keys.get("tokenizer.ggml.add_bos_token") is True and "bos" in named:
        opening = dict(id="opening", ids=[ids["bos"]], tokens=[named["bos"]])
        core.post_processor = processors.TemplateProcessing("opening $A", "opening $A $B:1", [opening])
    template = keys.get("tokenizer.chat_template")
    return PreTrainedTokenizerFast(
        tokenizer_object=core,
        chat_template=template if isinstance(template, str) else None,
        padding_side="left",
        clean_up_tokenization_spaces=False,
        **{f"{name}_token": token for name, token in named.items()},
    )


def _strings(keys: dict[str, Value], name: str) -> list[str]:
    value = keys[f"tokenizer.ggml.{name}"]
    if not isinstance(value, Strings):
        raise ValueError(f"tokenizer.ggml.{name} is no array of strings")
    return value.read()
