"""The command line, and the conversation behind `moezoo chat`."""

import io
import json
import sys

import pytest
import tiny
import torch
import transformers
from helpers import FAMILIES, load, python, stock

from moezoo import cli
from moezoo.cli.text import Printer
from moezoo.kernels import _native
from moezoo.text.chat import Conversation, ReplyStreamer, load_tokenizer
from moezoo.text.replies import ReplyParser


@pytest.fixture
def command(monkeypatch, capsys):
    """command(*arguments) -> (exit status or error message, standard output, standard error)"""

    def run(*arguments, typed=""):
        monkeypatch.setattr(sys, "argv", ["moezoo", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        capsys.readouterr()
        with pytest.raises(SystemExit) as end:
            cli.main()
        return end.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(("flags", "text"), [((), "<|user|>Hi there<|assistant|>"), (["--raw"], "Hi there")])
def test_generate_prints_transformers_text_and_its_speed(command, checkpoint, flags, text):
    folder = checkpoint("glm4_moe")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    new = stock(folder).generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=8)[0, -8:]
    status, out, errors = command("generate", folder, "--prompt", "Hi there", "--max-new-tokens", 8, *flags)
    assert (status, out.strip()) == (0, tokenizer.decode(new, skip_special_tokens=True).strip())
    assert "decode 8 tokens at" in errors


def test_sampling_is_repeatable_and_drafting_is_reported(command, checkpoint):
    base = [
        "generate",
        checkpoint("glm4_moe", mtp=True),
        "--prompt",
        "Hi",
        "--max-new-tokens",
        9,
        "--top-p",
        0.9,
        "--seed",
    ]
    plain, other, drafted = command(*base, 1), command(*base, 2), command(*base, 1, "--mtp")
    assert plain[1] == drafted[1] != other[1] and "of drafts accepted" in drafted[2]


def test_mistakes_are_one_line(command, own_checkpoint, checkpoint):
    bare, folder = own_checkpoint("granitemoe"), checkpoint("granitemoe")
    (bare / "tokenizer.json").unlink()
    for arguments, message in [
        (["generate", "./nowhere", "--prompt", "x"], "there is no folder"),
        (["generate", bare, "--prompt", "x"], "has no tokenizer"),
        (["generate", folder, "--prompt", "", "--raw"], "the prompt is empty"),
        (["generate", folder, "--prompt", "x", "--quantize", "int3"], "quantize must be"),
        (["generate", folder, "--prompt", "x", "--mtp"], "no draft"),
        (["convert", folder, bare], "already exists"),
        (["inspect", folder.parent], "has no config.json"),
        (["verify", folder, "--reference", checkpoint("gpt_oss")], "the reference is gpt_oss"),
    ]:
        status, out, _ = command(*arguments)
        assert message in status and "\n" not in status and not out


def test_info_inspect_convert_bench_and_verify(command, checkpoint, own_checkpoint, tmp_path):
    folder = checkpoint("gpt_oss")
    assert json.loads(command("info", "--json")[1])["isa"] in _native.usable_isas()[-2:]
    assert command("convert", folder, tmp_path / "out", "--quantize", "int4")[0] == 0
    facts, total = json.loads(command("inspect", tmp_path / "out", "--json")[1]), stock(folder).num_parameters()
    assert (facts["total_parameters"], facts["active_parameters"]) == (
        total,
        total - 4 * 5 * (3 * 64 * 96 + 2 * 96 + 64),
    )
    assert facts["cache_bytes_per_token"] == 2 * 2 * 48 * 2  # two full layers; keys and values; 16 bits
    assert facts["memory_bytes"]["as stored"] == pytest.approx(load(tmp_path / "out").get_memory_footprint(), rel=0.03)
    assert all("isa" in out or "fits" in out for out in (command("info")[1], command("inspect", folder)[1]))
    assert "decode uses" in command("bench", folder, "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1)[1]
    status, out, _ = command("verify", tmp_path / "out", "--tokens", 12, "--json")
    assert (status, json.loads(out)["ok"]) == (0, True)
    status, out, _ = command(
        "verify", tiny.edit_config(own_checkpoint("gpt_oss"), sliding_window=9), "--reference", folder, "--tokens", 12
    )
    assert status == 1 and "first divergence is model.layers.0.self_attn" in out


def test_help_starts_without_torch():
    result = python("-X", "importtime", "-m", "moezoo", "--help")
    assert "generate" in result.stdout and "moezoo.cli" in result.stderr and "torch" not in result.stderr


# Like GLM's and GPT-OSS's, it opens a reply in one way and records it in another.
REWRITING_TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|assistant|>{% endif", "<|assistant|>Well: {% endif")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_keeps_its_cache_through_rewrites_and_ctrl_c(checkpoint, family):
    model, tokenizer, options = load(checkpoint(family)), load_tokenizer(checkpoint(family)), dict(max_new_tokens=100)
    tokenizer.chat_template, calls = REWRITING_TEMPLATE, iter(range(1000))
    chat = Conversation(model, tokenizer, system="Be brief.")
    chat.say("The first question", print, **options)

    def interrupt(*_):
        if next(calls) == 5:
            raise KeyboardInterrupt

    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        chat.say("The second", print, **options)
    fresh = Conversation(model, tokenizer)
    fresh.messages = list(chat.messages)
    assert chat.say("The third", print, max_new_tokens=10) == fresh.say("The third", print, max_new_tokens=10)
    assert torch.equal(chat.cache.token_ids, fresh.cache.token_ids) and chat.reused_tokens > 50 > fresh.reused_tokens


def test_chat_reads_turns_until_the_input_ends(command, checkpoint):
    status, out, errors = command(
        "chat", checkpoint("falcon_h1"), "--max-new-tokens", 5, typed="One\n\nTwo\n/clear\nOne\n"
    )
    assert status == 0 and out.split("\n")[0] == out.split("\n")[-2]
    assert errors.count("[0 tokens from the cache") == 2 and errors.count("tokens from the cache") == 3


def test_reasoning_is_shown_apart_from_the_answer(checkpoint, capsys):
    tokenizer = load_tokenizer(checkpoint("gpt_oss"))
    tokenizer.chat_template += "<|channel|>"
    streamer = ReplyStreamer(tokenizer, ReplyParser(), Printer())
    reply = "<|channel|>analysis<|message|>Two and two.<|end|><|start|>assistant<|channel|>final<|message|>Four.<pad>"
    for tokens in ([1, 2], *([token] for token in tokenizer.encode(reply))):
        streamer.put(torch.tensor(tokens))
    streamer.end()
    assert tuple(capsys.readouterr()) == ("Four.", "[reasoning] Two and two.\n")
