"""`generate` and `Engine` stop wherever the server does."""

import json

import dialects
import gguf_files
import llama_cpp_tools
import pytest
import tiny
from gguf import GGUFValueType as Kind
from helpers import prompt
from hub import serving

import moezoo
from moezoo.text.template import Template


def model_folder(folder, dialect, listed):
    tiny.granitemoe(folder, vocab_size=dialects.VOCABULARY, num_hidden_layers=1)
    dialects.tokenizer(dialect).save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(dict(eos_token_id=listed)))
    return folder


def first_tokens(model, forced):
    """Of `generate` and of an `Engine`, where the model would say `forced` for ever."""

    def force(_, __, logits):
        logits[..., forced] = 1e4

    with model.lm_head.register_forward_hook(force):
        engine = moezoo.Engine(model)
        request = engine.add(prompt(1, 5), max_new_tokens=3)
        while engine.busy:
            engine.step()
        return model.generate(prompt(1, 5), max_new_tokens=3)[0, 5:].tolist(), request.tokens


@pytest.mark.parametrize("listed", [5, None])
@pytest.mark.parametrize(
    ("dialect", "end"), [("glm", "<|observation|>"), ("harmony", "<|call|>"), ("hermes", "<|im_end|>")]
)
def test_a_folder_that_lists_too_few_ends(tmp_path, dialect, end, listed):
    model = moezoo.from_pretrained(model_folder(tmp_path, dialect, listed))
    tokenizer = moezoo.load_tokenizer(tmp_path)
    token = tokenizer.convert_tokens_to_ids(end)
    assert first_tokens(model, token) == ([token], [token])
    assert first_tokens(model, 6) == ([6] * 3, [6] * 3)
    assert sorted(model.generation_config.eos_token_id) == Template(tokenizer).end_tokens(listed)


def test_the_tokenizers_own_end_counts_only_where_the_model_lists_none(tmp_path):
    for listed, expected in [(None, [dialects.tokenizer("granite").eos_token_id]), (5, 5)]:
        model = moezoo.from_pretrained(model_folder(tmp_path, "granite", listed))
        assert model.generation_config.eos_token_id == expected


def test_a_template_inside_the_tokenizers_config_and_a_damaged_tokenizer(tmp_path):
    folder = model_folder(tmp_path, "harmony", 5)
    (folder / "chat_template.jinja").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | dict(chat_template=dialects.HARMONY)))
    assert moezoo.from_pretrained(folder).generation_config.eos_token_id == [5, 256, 257]
    (folder / "tokenizer.json").write_text('{"added_tokens": [{"id"')
    assert moezoo.from_pretrained(folder).generation_config.eos_token_id == 5


def test_a_model_from_the_hub_before_its_tokenizer_is_asked_for(tmp_path, monkeypatch):
    with serving(model_folder(tmp_path / "repository", "harmony", 5), tmp_path / "cache", monkeypatch):
        for options in ({}, dict(local_files_only=True)):
            assert moezoo.from_pretrained("owner/model", **options).generation_config.eos_token_id == [5, 256, 257]


def test_a_gguf_file_whose_template_has_ends_of_its_own(tmp_path):
    keys, tensors = gguf_files.read(llama_cpp_tools.stored("falcon_h1", tmp_path))
    tokens = keys["tokenizer.ggml.tokens"][0]
    tokens[token := tokens.index("<|call|>")] = "<|im_end|>"
    keys["tokenizer.chat_template"] = dialects.HERMES, [Kind.STRING]
    model = moezoo.from_pretrained(gguf_files.write(tmp_path / "a.gguf", keys, tensors))
    assert first_tokens(model, token) == ([token], [token])
