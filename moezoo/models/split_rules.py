"""How tokenizers cut text into words before they merge. A GGUF file or a tiktoken.model only names its rule."""

from typing import NamedTuple


class SplitRule(NamedTuple):
    pattern: str | None  # a regular expression for a word
    then_gpt2: bool = False  # GPT-2's pattern cuts the words further
    ignore_merges: bool = False  # a word that is a token is taken whole
    before: tuple[str, ...] = ()  # patterns whose matches are cut out first, one after another
    nfc: bool = False  # the text is first put into Unicode's composed form
    ranked: bool = False  # as in tiktoken, any two pieces merge if they spell a token, the lowest id first


class PieceKind(NamedTuple):
    """A vocabulary in SentencePiece's style. It merges characters and not bytes, and cuts no words."""

    scored: bool  # the tokens' scores order the merges, which the file does not list
    space_prefix: bool  # a space is put before the text, unless the file says otherwise


class TiktokenRule(NamedTuple):
    """What the code beside a tiktoken.model knows, and its data does not say."""

    split: SplitRule
    reserved: int  # how many ids after the file's own are control tokens
    unnamed: str  # the spelling of one that tokenizer_config.json does not list, given its id


CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
DIGITS = r"\p{N}{1,3}"
SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def cased_words(upper: str = UPPER, lower: str = LOWER, ending: str = f"{CONTRACTION}?") -> str:
    """A capital after a small letter starts a new word."""
    return f"{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}"


def without_han(letters: str) -> str:
    return rf"[{letters}&&[^\p{{Han}}]]"


LLAMA_3 = SplitRule(rf"{CONTRACTION}|{LEAD}\p{{L}}+|{DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}", ignore_merges=True)
O200K = SplitRule(rf"{cased_words()}|{DIGITS}|{SYMBOLS}[\r\n/]*|{SPACES}", ignore_merges=True)
STARCODER = SplitRule(r"\p{N}", then_gpt2=True)
QWEN_2 = SplitRule(rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SYMBOLS}[\r\n]*|{SPACES}", nfc=True)
QWEN_3_5 = SplitRule(
    rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}", nfc=True
)
DEEPSEEK_3 = SplitRule(
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
    before=(DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+"),  # the common Chinese characters, and kana
)
KIMI_K2 = SplitRule(
    rf"\p{{Han}}+|{cased_words(without_han(UPPER), without_han(LOWER))}|{DIGITS}|{SYMBOLS}[\r\n]*|{SPACES}",
    ignore_merges=True,
    ranked=True,
)
TEKKEN = SplitRule(rf"{cased_words(ending='')}|\p{{N}}|{SYMBOLS}[\r\n/]*|{SPACES}", ignore_merges=True)

# By tokenizer.ggml.pre. llama.cpp names a rule after the first model that was seen with it.
COMMON_RULES = {
    "llama-bpe": LLAMA_3,
    "gpt-4o": O200K,
    "refact": STARCODER,
    "starcoder": STARCODER,
    "qwen2": QWEN_2,
    "qwen35": QWEN_3_5,
    "deepseek-v3": DEEPSEEK_3,
    "joyai-llm": DEEPSEEK_3,
    "kimi-k2": KIMI_K2,
    "minimax-m2": SplitRule(O200K.pattern, nfc=True),
    "pixtral": TEKKEN,  # Nemotron 3
    "dbrx": SplitRule(LLAMA_3.pattern),  # Granite 4
}
# By tokenizer.ggml.model. The only other kind is "gpt2", which takes one of the rules above.
PIECE_KINDS = {
    "llama": PieceKind(scored=True, space_prefix=True),  # Mixtral
    "gemma4": PieceKind(scored=False, space_prefix=False),
}
# By the tokenizer_class in tokenizer_config.json.
TIKTOKEN_RULES = {"TikTokenTokenizer": TiktokenRule(KIMI_K2, reserved=256, unnamed="<|reserved_token_{}|>")}
