"""How tokenizers cut text into words before they merge. A GGUF file only names its rule."""

from typing import NamedTuple


class SplitRule(NamedTuple):
    pattern: str | None  # a regular expression for a word
    then_gpt2: bool = False  # GPT-2's pattern cuts the words further
    ignore_merges: bool = False  # a word that is a token is taken whole


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGITS = r"\p{N}{1,3}"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = SplitRule(rf"{CONTRACTION}|{LEAD}\p{{L}}+|{DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}", ignore_merges=True)
O200K = SplitRule(
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?|{DIGITS}|{SYMBOLS}[\r\n/]*|{SPACES}",
    ignore_merges=True,
)
STARCODER = SplitRule(r"\p{N}", then_gpt2=True)
COMMON_RULES = {"llama-bpe": LLAMA_3, "gpt-4o": O200K, "refact": STARCODER, "starcoder": STARCODER}
