"""The tokenizer, the chat template and the special ids that a GGUF file's keys describe."""

from typing import Any

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from moezoo.loaders.gguf.header import Strings, Value

SPECIAL, ADDED, UNUSED = 3, 4, 5  # of the tokens' types
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGITS = r"\p{N}{1,3}"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|{DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}"
O200K = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|{DIGITS}|{SYMBOLS}[\r\n/]*|{SPACES}"
)
# A file only names its rule. Here: the pattern; whether GPT-2's follows it; whether a known word skips the merges.
SPLIT_RULES = {
    "glm4": (LLAMA_3, False, True),
    "glm5": (LLAMA_3, False, True),
    "falcon-h1": (LLAMA_3, False, True),
    "llama-bpe": (LLAMA_3, False, True),
    "gpt-4o": (O200K, False, True),
    "refact": (r"\p{N}", True, False),
    "starcoder": (r"\p{N}", True, False),
}
# The publishers' configs list several ends of a turn, and a file may have kept only one.
GLM_ENDS = "<|endoftext|>", "<|user|>", "<|observation|>"
ENDS = {
    "gpt-oss": ("<|return|>", "<|endoftext|>", "<|call|>"),
    **dict.fromkeys(("glm4moe", "deepseek2", "glm-dsa", "glm5-next", "glm5next"), GLM_ENDS),
}


def token_id(keys: dict[str, Value], role: str) -> int | None:
    value = keys.get(f"tokenizer.ggml.{role}_token_id")
    return value if type(value) is int and 0 <= value < 1 << 31 else None


def special_ids(keys: dict[str, Value]) -> dict[str, Any]:
    ends = [token_id(keys, role) for role in ("eos", "eot", "eom")]
    tokens = keys.get("tokenizer.ggml.tokens")
    if (usual := ENDS.get(str(keys["general.architecture"]))) and isinstance(tokens, Strings):
        ends += [index for index, token in enumerate(tokens.read()) if token in usual]
    listed = list(dict.fromkeys(end for end in ends if end is not None))
    return dict(
        bos_token_id=token_id(keys, "bos"),
        pad_token_id=token_id(keys, "padding"),
        eos_token_id=listed[0] if len(listed) == 1 else listed or None,
    )


def has_tokenizer(keys: dict[str, Value]) -> bool:
    rule = keys.get("tokenizer.ggml.pre")
    return isinstance(rule, str) and rule in SPLIT_RULES


def build_tokenizer(keys: dict[str, Value]) -> PreTrainedTokenizerFast:
    kind, rule = (str(keys.get(f"tokenizer.ggml.{name}")) for name in ("model", "pre"))
    if kind != "gpt2" or rule not in SPLIT_RULES:
        raise ValueError(f"its tokenizer is {kind!r} with the rule {rule!r}; moezoo knows {', '.join(SPLIT_RULES)}")
    pattern, then_gpt2, ignore_merges = SPLIT_RULES[rule]
    tokens = _strings(keys, "tokens")
    types = list(zip(tokens, np.asarray(keys["tokenizer.ggml.token_type"]).tolist(), strict=True))
    vocabulary = {token: index for index, (token, type) in enumerate(types) if type != UNUSED}
    merges = [merge.partition(" ")[::2] for merge in _strings(keys, "merges")]
    for merge in merges:
        if "".join(merge) not in vocabulary:  # the library would panic
            raise ValueError(f"its tokenizer merges {merge!r:.80} into no token")
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=ignore_merges))
    bytes_as_text = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=then_gpt2)
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), bytes_as_text])
    if rule == "refact" and keys["general.architecture"] == "granitemoe":
        core.pre_tokenizer = bytes_as_text  # the converter names that rule, but Granite splits off no digits first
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
