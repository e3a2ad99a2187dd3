"""Tokenizers that are built from a GGUF file or a tiktoken.model give the ids of the publisher's own library."""

import io
import json
import random
import unicodedata
from base64 import b64encode
from pydoc_data.topics import topics

import gguf_files
import llama_cpp_tools
import pytest
import regex
import sentencepiece
import tiktoken
import tiny
import tokenizers
import transformers
from gguf import GGUFValueType as Kind
from gguf import TokenType
from hub import serving
from transformers.models.qwen2 import tokenization_qwen2
from transformers.models.qwen3_5 import tokenization_qwen3_5

import moezoo
from moezoo import CheckpointError
from moezoo.loaders.companions import read_tokenizer
from moezoo.loaders.convert import convert
from moezoo.loaders.gguf.header import read_set
from moezoo.loaders.gguf.tokenizer import build_tokenizer
from moezoo.loaders.load import Storage
from moezoo.text.stream import ReplyStream
from moezoo.text.vocabulary import BYTE_OF, Vocabulary

MIXED = gguf_files.TEXT + " 中文abcDEF漢字かなカナー々 cafe\u0301 a/b;\n/c .Net x_y~z `q` [w] ǅa\u3000\xa0"
CORPUS = [topics["execmodel"], *[MIXED] * 20]
PARTS = [*MIXED, *MIXED.split(), "the", "   ", "\n\n", "'S"]
TEXTS = ["", " ", " a", "  a  ", "\n", MIXED, topics["execmodel"][:500], "unseen: ᚠ𐍈\0"]
TEXTS += ["".join(random.Random(seed).choices(PARTS, k=12)) for seed in range(100)]
CONTROLS = ["<bos>", "<eos>"]

# The patterns as their publishers write them.
TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
CASED = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}HAN]*[\p{Ll}\p{Lm}\p{Lo}\p{M}HAN]+END|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}HAN]+[\p{Ll}\p{Lm}\p{Lo}\p{M}HAN]*END|"
)
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
KIMI = r"[\p{Han}]+|" + CASED.replace("HAN", r"&&[^\p{Han}]").replace("END", f"{ENDING}?")
KIMI += r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + TAIL
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    + TAIL,
]
PATTERNS = {
    "qwen2": [tokenization_qwen2.PRETOKENIZE_REGEX],
    "qwen35": [tokenization_qwen3_5.PRETOKENIZE_REGEX],
    "deepseek-v3": DEEPSEEK,
    "joyai-llm": DEEPSEEK,
    "kimi-k2": [KIMI],
    "minimax-m2": [
        CASED.replace("HAN", "").replace("END", f"{ENDING}?") + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + TAIL
    ],
    "pixtral": [CASED.replace("HAN", "").replace("END", "") + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + TAIL],
    "dbrx": [ENDING + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + TAIL],
}
COMPOSING = ("qwen2", "qwen35", "minimax-m2")
MODEL_TYPES = {
    "qwen3_moe": "qwen2",
    "qwen3_next": "qwen2",
    "qwen3_5_moe": "qwen35",
    "qwen3_5_moe_text": "qwen35",
    "deepseek_v3": "deepseek-v3",
    "deepseek_v32": "deepseek-v3",
    "deepseek_v4": "joyai-llm",
    "kimi_k25": "kimi-k2",
    "minimax_m2": "minimax-m2",
    "nemotron_h": "pixtral",
    "granitemoehybrid": "dbrx",
    "mixtral": "llama",
    "gemma4": "gemma4",
    "gemma4_text": "gemma4",
}


def from_gguf(folder, fields):
    """`fields` are the keys under tokenizer.ggml, and None leaves one out."""
    kinds = {str: Kind.STRING, bool: Kind.BOOL, int: Kind.INT32, float: Kind.FLOAT32}
    keys = {"general.architecture": ("any", [Kind.STRING])}
    for name, value in fields.items():
        if value is not None:
            types = [Kind.ARRAY, kinds[type(value[0])]] if isinstance(value, list) else [kinds[type(value)]]
            keys[f"tokenizer.ggml.{name}"] = value, types
    return build_tokenizer(read_set(gguf_files.write(folder / "vocabulary.gguf", keys, {}))[0])


def encoded(tokenizer, texts=TEXTS):
    return [tokenizer.encode(text, add_special_tokens=False) for text in texts]


def streamed(vocabulary, ids):
    stream = ReplyStream.raw(vocabulary)
    pieces = [piece for token in ids for piece in stream.put(token)] + stream.end(finished=True)
    return "".join(text for _, text in pieces)


@pytest.fixture(scope="module")
def byte_fields():
    """Trained on whole lines, so that a missing cut lets tokens merge across it. No merge makes the token "zq"."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    options = dict(vocab_size=600, initial_alphabet=list(BYTE_OF), max_token_length=8, show_progress=False)
    core.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(**options))
    tokens = [*map(core.id_to_token, range(core.get_vocab_size())), "zq"]
    return dict(
        model="gpt2",
        tokens=[*tokens, "<|endoftext|>", *CONTROLS, "<think>", "[PAD]"],
        token_type=[1] * len(tokens) + [3, 3, 3, 4, 5],
        merges=[" ".join(merge) for merge in json.loads(core.to_str())["model"]["merges"]],
        bos_token_id=len(tokens) + 1,
        eos_token_id=len(tokens) + 2,
    )


@pytest.fixture(scope="module")
def ranks(byte_fields):
    return {bytes(map(BYTE_OF.get, token)): rank for rank, token in enumerate(byte_fields["tokens"][:-5])}


def train_pieces(**options):
    """A model with Mixtral's settings, and the keys that llama.cpp's converter writes for it."""
    settings = dict(model_type="bpe", vocab_size=600, byte_fallback=True, split_digits=True, character_coverage=0.99)
    settings |= dict(normalization_rule_name="identity", remove_extra_whitespaces=False, num_threads=1, minloglevel=2)
    settings |= dict(allow_whitespace_only_pieces=True, bos_piece="<bos>", eos_piece="<eos>")
    data, lines = io.BytesIO(), "\n".join(CORPUS).splitlines()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=data, **settings | options)
    model = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue())
    ids = range(model.vocab_size())
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control, TokenType.BYTE: model.is_byte}
    types = [next((int(type) for type, applies in tests.items() if applies(index)), 1) for index in ids]
    fields = dict(tokens=list(map(model.id_to_piece, ids)), scores=list(map(model.get_score, ids)), token_type=types)
    return model, fields | dict(model="llama", pre="default", unknown_token_id=0, bos_token_id=1, eos_token_id=2)


@pytest.fixture(scope="module")
def pieces():
    return train_pieces()


@pytest.fixture(scope="module")
def gemma(pieces):
    """transformers' tokenizer for Gemma, and its keys. The merges' order is not that of the scores or the ids."""
    tokens = [*pieces[1]["tokens"], "<pad>", "<mask>"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    halves = [(token[:cut], token[cut:]) for token in reversed(tokens) for cut in range(1, len(token))]
    merges = [pair for pair in halves if set(pair) <= vocabulary.keys()]
    fields = dict(model="gemma4", pre=None, tokens=tokens, token_type=pieces[1]["token_type"] + [3, 3])
    fields |= dict(scores=[-1000.0] * len(tokens), merges=[" ".join(pair) for pair in merges])
    return transformers.GemmaTokenizer(vocab=vocabulary, merges=merges), pieces[1] | fields


@pytest.fixture
def built(tmp_path, byte_fields, pieces, gemma):
    """built(a rule or a kind, **other keys) -> its tokenizer"""
    kinds = dict(llama=pieces[1], gemma4=gemma[1])
    return lambda name, **fields: from_gguf(tmp_path, kinds.get(name, byte_fields | dict(pre=name)) | fields)


@pytest.mark.parametrize("rule", PATTERNS)
def test_a_rule_cuts_the_words_that_its_publishers_patterns_do(built, rule):
    core = built(rule).backend_tokenizer
    for text in TEXTS:
        words = [unicodedata.normalize("NFC", text) if rule in COMPOSING else text]
        for pattern in PATTERNS[rule]:
            words = [part for word in words for part in regex.split(f"(?V1)({pattern})", word) if part]
        ours = core.pre_tokenizer.pre_tokenize_str(core.normalizer.normalize_str(text) if core.normalizer else text)
        assert [bytes(map(BYTE_OF.get, word)).decode() for word, _ in ours] == words
    assert len(core.encode("zq").ids) == (1 if rule in ("kimi-k2", "pixtral") else 2)


@pytest.mark.parametrize("rule", ["kimi-k2", "pixtral"])
def test_the_rules_that_come_from_tiktoken_give_its_ids(built, ranks, rule):
    theirs = tiktoken.Encoding(rule, pat_str=PATTERNS[rule][0], mergeable_ranks=ranks, special_tokens={})
    assert encoded(built(rule)) == list(map(theirs.encode, TEXTS))


def test_kimis_file_needs_no_merges(built):
    assert encoded(built("kimi-k2", merges=None)) == encoded(built("kimi-k2"))


@pytest.mark.parametrize(("rule", "nfc", "text"), [("qwen2", False, "e\u0301"), ("dbrx", True, "é")])
def test_a_file_has_the_last_word_on_composing(built, rule, nfc, text):
    tokenizer = built(rule, **{"normalizer.nfc": nfc})
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == text


@pytest.mark.parametrize(
    ("options", "fields"),
    [({}, {}), (dict(add_dummy_prefix=False), dict(add_space_prefix=False)), (dict(byte_fallback=False), {})],
)
def test_scored_pieces_give_the_ids_of_sentencepiece(tmp_path, options, fields):
    theirs, own = train_pieces(**options)
    ours = from_gguf(tmp_path, own | fields)
    assert list(map(ours.encode, TEXTS)) == theirs.encode(TEXTS, add_bos=True)


def test_scores_order_the_merges_and_ids_stand_in_for_lost_ones(tmp_path):
    tokens = ["<unk>", "▁▁", "ab", "bc", "▁a", *"abc▁"]
    fields = dict(model="llama", tokens=tokens, token_type=[2] + [1] * 8, add_space_prefix=False)
    scored = from_gguf(tmp_path, fields | dict(scores=[0.0, -1.0, -3.0, -2.0, *[-9.0] * 5]))
    assert scored.tokenize("abc  a") == ["a", "bc", "▁▁", "a"]
    assert from_gguf(tmp_path, fields | dict(scores=[-1000.0] * 9)).tokenize("abc  a") == ["ab", "c", "▁", "▁a"]


@pytest.mark.parametrize(
    ("scheme", "spelt"), [(None, "▁a<eos>a<eos>▁a"), ("always", "▁a<eos>▁a<eos>▁a"), ("never", "a<eos>a<eos>▁a")]
)
def test_a_space_follows_a_control_token_only_if_the_file_asks(built, scheme, spelt):
    assert "".join(built("llama", **{"metaspace.prepend_scheme": scheme}).tokenize("a<eos>a<eos> a")) == spelt


def test_gemmas_kind_gives_the_ids_of_transformers(built, gemma):
    texts = [*TEXTS, "<bos>the<eos> the"]
    assert encoded(built("gemma4"), texts) == encoded(gemma[0], texts)


@pytest.mark.parametrize(("name", "by_default"), [("llama", True), ("gemma4", True), ("pixtral", False)])
def test_the_file_says_whether_a_text_opens_with_bos(built, name, by_default):
    for given in (None, True, False):
        tokenizer = built(name, add_bos_token=given)
        assert (tokenizer.encode("a")[0] == tokenizer.bos_token_id) == (by_default if given is None else given)


@pytest.mark.parametrize("name", [*PATTERNS, "llama", "gemma4"])
def test_text_comes_back_whole_and_token_by_token(built, name):
    tokenizer = built(name)
    vocabulary = Vocabulary(tokenizer)
    for text, ids in zip(TEXTS, encoded(tokenizer), strict=True):
        expected = unicodedata.normalize("NFC", text) if name in COMPOSING else text
        assert vocabulary.encode(text) == ids and tokenizer.decode(ids) == expected
        # A stream continues a prompt, so it keeps the space before its first word.
        assert streamed(vocabulary, ids) == (f" {expected}" if name == "llama" and text else expected)
    quoted = vocabulary.encode(vocabulary.quoted("<eos> a"))
    assert tokenizer.eos_token_id not in quoted and vocabulary.decode(quoted) == "<eos> a"


@pytest.mark.parametrize(("model_type", "name"), MODEL_TYPES.items())
def test_a_saved_tokenizer_reopens_with_the_same_ids(built, tmp_path, model_type, name):
    tokenizer, config = built(name, add_bos_token=True), transformers.AutoConfig.for_model(model_type)
    tokenizer.save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    again, texts = read_tokenizer(tmp_path, config), [*TEXTS, "<bos> a<eos>a<think>zq"]
    ids = tokenizer(texts).input_ids
    assert again(texts).input_ids == ids and again.decode(ids) == tokenizer.decode(ids)
    assert again.get_vocab() == tokenizer.get_vocab()


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("llama", dict(model="bert"), "is 'bert' with the rule 'default'; moezoo knows 'llama'"),
        ("llama", dict(scores=[0.0]), "scores must have a number for each of the 600 tokens"),
        ("llama", dict(scores=[float("nan")] * 600), "scores must have a number"),
        ("llama", dict(token_type=["1"] * 600), "token_type must have a number"),
        ("llama", dict(add_space_prefix="no"), "add_space_prefix must be true or false"),
        ("llama", {"metaspace.prepend_scheme": "last"}, "must be never, first or always"),
        ("llama", dict(remove_extra_whitespaces=True), "sets tokenizer.ggml.remove_extra_whitespaces"),
        ("llama", dict(bos_token_id=600), "bos_token_id is 600, but there are 600 tokens"),
        ("llama", dict(tokens=["a", "b"], scores=[0.0, 1.0], token_type=[1, 1]), "neither a token for each byte"),
        ("llama", dict(tokens=["a" * 2000], scores=[0.0], token_type=[1]), "has 2,000 characters"),
        ("gemma4", dict(merges=["a <eos>"]), "into no token"),
    ],
)
def test_a_faulty_vocabulary_is_refused(built, name, fields, message):
    with pytest.raises(ValueError, match=message):
        built(name, **fields)


def test_a_sentencepiece_vocabulary_travels_through_convert(tmp_path):
    theirs, fields = train_pieces(vocab_size=288, byte_fallback=False)
    keys, tensors = gguf_files.read(llama_cpp_tools.stored("granitemoe", tmp_path))
    keys = {name: value for name, value in keys.items() if not name.startswith("tokenizer.")}
    from_gguf(tmp_path, fields)
    keys = gguf_files.read(tmp_path / "vocabulary.gguf")[0] | keys
    convert(gguf_files.write(tmp_path / "model.gguf", keys, tensors), tmp_path / "out", Storage())
    for place in ("model.gguf", "out"):
        assert encoded(moezoo.load_tokenizer(tmp_path / place)) == theirs.encode(TEXTS)


@pytest.fixture
def kimi(own_checkpoint, ranks):
    """A model beside the files of Kimi's tokenizer."""
    folder = own_checkpoint("granitemoe")
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(b"%s %d\n" % (b64encode(t), rank) for t, rank in ranks.items()))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('the code of a checkpoint has run')")
    added = {0: "[BOS]", 1: "[EOS]", 2: "<|im_end|>", 22: "<think>", 254: "[UNK]", 255: "[PAD]"}
    settings = dict(
        tokenizer_class="TikTokenTokenizer",
        auto_map=dict(AutoTokenizer=["tokenization_kimi.TikTokenTokenizer", None]),
        added_tokens_decoder={len(ranks) + i: dict(content=t, special=t[0] == "[") for i, t in added.items()},
        additional_special_tokens=["<|im_end|>"],
        chat_template="the older template",
        bos_token="[BOS]",
        eos_token=dict(content="[EOS]"),
        unk_token="[UNK]",
        pad_token="[PAD]",
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def test_kimis_folder_gives_the_ids_of_tiktoken(kimi, ranks):
    listed = json.loads((kimi / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    reserved = range(len(ranks), len(ranks) + 256)
    controls = {listed[str(i)]["content"] if str(i) in listed else f"<|reserved_token_{i}|>": i for i in reserved}
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=controls)
    ours, texts = moezoo.load_tokenizer(kimi), [*TEXTS, "zq", " a ".join(controls)]
    ids = ours(texts).input_ids
    assert ids == [theirs.encode(text, allowed_special="all") for text in texts] and ours.decode(ids) == texts
    assert (len(ours), ours.eos_token_id, ours.pad_token_id) == (theirs.n_vocab, reserved[1], reserved[-1])
    marked = ours.encode(f"[BOS]<think>{MIXED}<|im_end|><|reserved_token_{reserved[3]}|>")
    assert streamed(Vocabulary(ours), marked) == f"<think>{MIXED}"
    assert ours.chat_template == tiny.CHAT_TEMPLATE
    (kimi / "chat_template.jinja").unlink()
    assert moezoo.load_tokenizer(kimi).chat_template == "the older template"


def test_kimis_tokenizer_travels_from_the_hub_through_every_kind_of_save(kimi, tmp_path, monkeypatch):
    expected = moezoo.load_tokenizer(kimi)
    with serving(kimi, tmp_path / "cache", monkeypatch) as hub:
        tokenizer = moezoo.load_tokenizer("owner/model")
        assert "tiktoken.model" in hub.downloaded and not {"tokenization_kimi.py", "model.safetensors"} & hub.downloaded
        convert("owner/model", tmp_path / "converted", Storage())
    moezoo.from_pretrained(kimi).save_pretrained(tmp_path / "saved")
    tokenizer.save_pretrained(kimi)  # a tokenizer.json now lies beside the tiktoken.model
    for folder in (tmp_path / "converted", tmp_path / "saved", kimi):
        again, texts = moezoo.load_tokenizer(folder), [*TEXTS, "[BOS]<think>zq[PAD]"]
        assert encoded(again, texts) == encoded(expected, texts) and again.chat_template == expected.chat_template
    assert "auto_map" not in (kimi / "tokenizer_config.json").read_text()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("tiktoken.model", lambda data: b"", "does not have a token for each byte"),
        ("tiktoken.model", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("tiktoken.model", lambda data: b"<html>\n" + data, "line 1 of tiktoken.model"),
        ("tiktoken.model", lambda data: data.replace(b"Ig== 1", b"I?== 1"), "line 2 of tiktoken.model"),
        ("tiktoken.model", lambda data: data.replace(b"Ig== 1", b"IQ== 1"), "repeats a token or skips an id"),
        ("tiktoken.model", lambda data: data[:-2], "repeats a token or skips an id"),
        ("tiktoken.model", lambda data: b"\n".join(data.splitlines()[:-1]), "not among the 256 after the 600 tokens"),
        ("tokenizer_config.json", lambda data: data[:-1], "tokenizer_config.json is not valid JSON"),
        ("tokenizer_config.json", lambda data: b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", lambda data: data.replace(b'"TikToken', b'"Other'), "class is TikTokenTokenizer"),
        ("tokenizer_config.json", lambda data: data.replace(b"added_tokens", b"other"), "must list its tokens by id"),
        ("tokenizer_config.json", lambda data: data.replace(b"<think>", b"[BOS]"), "the spelling of another token"),
        ("tokenizer_config.json", lambda data: data.replace(b"<think>", b"zq"), "the spelling of another token"),
        ("tokenizer_config.json", lambda data: data.replace(b'"<think>"', b"7"), "where a token should be"),
        ("tokenizer_config.json", lambda data: data.replace(b"[PAD]", b"[GAP]", 1), "the pad_token in"),
    ],
)
def test_a_damaged_file_of_kimis_is_refused(kimi, name, damage, message):
    (kimi / name).write_bytes(damage((kimi / name).read_bytes()))
    with pytest.raises(CheckpointError, match=message):
        moezoo.load_tokenizer(kimi)


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "model_type"),
    [("qwen2", "qwen3_moe"), ("qwen35", "qwen3_5_moe"), ("llama-spm", "mixtral"), ("gemma-4", "gemma4")],
)
def test_real_vocabularies_give_the_ids_that_llama_cpp_expects(tmp_path, name, model_type):
    path = llama_cpp_tools.checkout() / f"models/ggml-vocab-{name}.gguf"
    separator = "\n__ggml_vocab_test__\n"
    given = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(separator).split(separator)
    cases = zip(given, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True)
    # Qwen's own tokenizer composes accents, and llama.cpp's does not.
    cases = [(text, line) for text, line in cases if name != "qwen35" or unicodedata.is_normalized("NFC", text)]
    texts, expected = [text for text, _ in cases], [list(map(int, line.split())) for _, line in cases]
    tokenizer = build_tokenizer(read_set(path)[0])
    assert len(texts) > 40 and encoded(tokenizer, texts) == expected
    vocabulary = Vocabulary(tokenizer)
    for text, ids in zip(texts, expected, strict=True):
        assert tokenizer.decode(ids) == text
        assert streamed(vocabulary, ids) == (f" {text}" if name == "llama-spm" and text else text)
    assert not vocabulary.special & set(vocabulary.encode(vocabulary.quoted(" a".join(vocabulary.controls))))
    tokenizer.save_pretrained(tmp_path)
    assert encoded(read_tokenizer(tmp_path, transformers.AutoConfig.for_model(model_type)), texts) == expected
