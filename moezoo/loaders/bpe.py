"""Builds byte-pair encoders from a vocabulary, whichever file it came from."""

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers.tokenization_utils_base import generate_merges

from moezoo.models.split_rules import SplitRule

SPACE = "▁"  # as SentencePiece writes it
LONGEST_TOKEN = 1024  # finding a token's merges takes quadratic time

Merges = list[tuple[str, str]]


def scored_merges(scores: dict[str, float]) -> Merges:
    """Every pair of these tokens that spells another, from the highest score down."""
    if (longest := max(map(len, scores), default=0)) > LONGEST_TOKEN:
        raise ValueError(f"one of its tokens has {longest:,} characters, and the limit is {LONGEST_TOKEN:,}")
    return generate_merges({token: index for index, token in enumerate(scores)}, scores)


def ranked_merges(ranks: dict[str, int]) -> Merges:
    return scored_merges({token: -rank for token, rank in ranks.items()})


def over_bytes(vocabulary: dict[str, int], merges: Merges, rule: SplitRule) -> Tokenizer:
    """Tokens are spelt in GPT-2's alphabet, which has a printable character for each byte."""
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=rule.ignore_merges))
    if rule.nfc:
        core.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (*rule.before, rule.pattern) if pattern]
    bytes_as_text = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rule.then_gpt2)
    core.pre_tokenizer = pre_tokenizers.Sequence([*cuts, bytes_as_text])
    core.decoder = decoders.ByteLevel()
    return core


def over_characters(vocabulary: dict[str, int], merges: Merges, unknown: str | None, prefix: str) -> Tokenizer:
    """A character that is no token falls back to the tokens of its bytes, or else to `unknown`.

    `prefix` says where a space is put: "never", "first" in the text, or "always", which is after added tokens too.
    """
    if unknown is None and any(f"<0x{byte:02X}>" not in vocabulary for byte in range(256)):
        raise ValueError("its tokenizer has neither a token for each byte nor one for unknown characters")
    core = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if prefix != "never":
        # A single Metaspace gives no prefix to a text that starts with a space, so decoding would lose that space.
        at_start = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        respell = pre_tokenizers.Metaspace(SPACE, prepend_scheme=prefix, split=False)
        core.pre_tokenizer = pre_tokenizers.Sequence([at_start, respell])
        steps.append(decoders.Strip(" ", left=1))
    core.decoder = decoders.Sequence(steps)
    return core
