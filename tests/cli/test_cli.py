"""The command line, and the conversation behind `moezoo chat`."""

import io
import json
import os
import re
import sys

import dialects
import pytest
import seeing
import tiny
import torch
import transformers
from helpers import FAMILIES, ROOT, load, python, stock

import moezoo
from moezoo import cli
from moezoo.cli.text import Printer
from moezoo.kernels import _native
from moezoo.layers import Cache
from moezoo.text.chat import Conversation, ReplyStreamer
from moezoo.text.stream import ReplyStream
from moezoo.text.template import EFFORTS, Template


@pytest.fixture
def command(monkeypatch, capsys):
    """command(*arguments) -> (exit status or error message, standard output, standard error)"""

    def run(*arguments, typed="", terminal=False):
        monkeypatch.setattr(sys, "argv", ["moezoo", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        sys.stdin.isatty = lambda: terminal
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
        (["generate", folder, "--prompt", "x", "--quantize", "int2"], "quantize must be"),
        (["generate", folder, "--prompt", "x", "--mtp"], "no draft"),
        (["generate", folder], "the prompt is empty"),
        (["generate", folder, "--prompt", "x", "--file", "y"], "not both"),
        (["generate", folder, "x", "--prompt", "y"], "not both"),
        (["generate", folder, "--file", bare / "absent.txt"], "absent.txt"),
        (["generate", folder, "--file", folder / "model.safetensors"], "is not UTF-8"),
        (["generate", folder, "--prompt", "x", "--raw", "--system", "y"], "cannot go with --raw"),
        (["generate", folder, "--prompt", "x", "--reasoning-effort", "some"], "must be one of none, minimal, low"),
        (["generate", folder, "--prompt", "x", "--cache-dtype", "int3"], "cache_dtype must be"),
        (["serve", folder, "--port", 0, "--cache-memory", 0.001, "--context-length", 99999], "99999 tokens need"),
        (["serve", folder, "--api-key", ""], "--api-key is empty"),
        (["convert", folder, bare], "already exists"),
        (["inspect", folder.parent], "has no config.json"),
        (["verify", folder, "--reference", checkpoint("gpt_oss")], "the reference is gpt_oss"),
    ]:
        status, out, _ = command(*arguments)
        assert message in status and "\n" not in status and not out


@pytest.mark.extended
def test_bench_times_every_usable_instruction_set(command):
    facts = json.loads(command("bench", "--isas", "--json", "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1)[1])
    assert set(facts["isas"]) | {"portable"} == set(_native.usable_isas())
    assert all(speed > 0 for speeds in facts["isas"].values() for speed in speeds.values())
    assert "name a model" in command("bench")[0]


def test_info_inspect_convert_bench_and_verify(command, checkpoint, own_checkpoint, tmp_path):
    folder = checkpoint("gpt_oss")
    assert json.loads(command("info", "--json")[1])["isa"] in _native.usable_isas()[-3:]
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
    assert status == 1 and "is not sound: model.layers.0.self_attn is the first" in out.splitlines()[0]


def test_perplexity_and_divergence_are_those_of_transformers_logits(command, checkpoint, tmp_path):
    folder, other, file = checkpoint("gpt_oss"), checkpoint("gpt_oss", seed=1), tmp_path / "text"
    file.write_text("The ferry left at dawn with 214 passengers and a piano. " * 7)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(file.read_text(), return_tensors="pt")["input_ids"][0]
    ours, theirs = (
        torch.cat([stock(own)(window[None]).logits[0] for window in ids[:-1].split(300)]).log_softmax(-1).detach()
        for own in (folder, other)
    )
    flags = "--backend", "torch", "--context", 300
    assert json.loads(command("perplexity", folder, file, *flags, "--reference", other, "--json")[1]) == pytest.approx(
        dict(
            tokens=len(ids) - 1,
            context=300,
            perplexity=float(torch.nn.functional.nll_loss(ours, ids[1:]).exp()),
            reference_perplexity=float(torch.nn.functional.nll_loss(theirs, ids[1:]).exp()),
            mean_kl=float(torch.nn.functional.kl_div(ours, theirs, log_target=True, reduction="batchmean")),
            top_token_agreement=float((ours.argmax(1) == theirs.argmax(1)).float().mean()),
        ),
        rel=1e-4,
    )
    assert "perplexity" in command("perplexity", folder, file, "--tokens", 9)[1]
    file.write_text("a")
    assert "fewer than two tokens" in command("perplexity", folder, file)[0]


@pytest.mark.extended
def test_lm_eval_scores_a_task_as_it_does_in_transformers(command, own_checkpoint, tmp_path):
    folder = own_checkpoint("falcon_h1")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|end|>").save_pretrained(folder)
    (tmp_path / "rows.json").write_text(json.dumps([dict(start="The cat", end="sat"), dict(start="Up", end="a")]))
    task = dict(task="own", dataset_path="json", dataset_kwargs=dict(data_files=str(tmp_path / "rows.json")))
    task |= dict(test_split="train", output_type="loglikelihood", doc_to_text="start", doc_to_target="end")
    (tmp_path / "own.yaml").write_text(json.dumps(task | dict(metric_list=[dict(metric="perplexity")])))
    scores = []
    for model, option in [("moezoo", "exact=True"), ("hf", "dtype=float32")]:
        flags = "--model", model, "--model_args", f"pretrained={folder},{option}", "--device", "cpu"
        result = command("lm-eval", *flags, "--tasks", tmp_path / "own.yaml", "--output_path", tmp_path / model)
        assert result[0] == 0
        (path,) = (tmp_path / model).rglob("results*.json")
        scores.append(json.loads(path.read_text())["results"]["own"]["perplexity,none"])
    assert scores[0] == pytest.approx(scores[1], rel=1e-3)


def test_help_starts_without_torch():
    result = python("-X", "importtime", "-m", "moezoo", "--help")
    assert "generate" in result.stdout and "moezoo.cli" in result.stderr and "torch" not in result.stderr


# Like GLM's and GPT-OSS's, it opens a reply in one way and records it in another.
REWRITING_TEMPLATE = tiny.CHAT_TEMPLATE.replace("<|assistant|>{% endif", "<|assistant|>Well: {% endif")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_conversation_keeps_its_cache_through_rewrites_and_ctrl_c(checkpoint, family, monkeypatch):
    model = load(checkpoint(family))
    tokenizer = moezoo.load_tokenizer(checkpoint(family))
    tokenizer.chat_template = REWRITING_TEMPLATE
    chat = Conversation(model, Template(tokenizer), system="Be brief.")
    chat.say("The first question", print, 100)
    calls = iter(range(1000))

    def interrupt(*arguments, commit=Cache.move_to):
        if next(calls) == 5:
            raise KeyboardInterrupt
        commit(*arguments)

    monkeypatch.setattr(Cache, "move_to", interrupt)
    with pytest.raises(KeyboardInterrupt):
        chat.say("The second", print, 100)
    fresh = Conversation(model, Template(tokenizer))
    fresh.messages = list(chat.messages)
    assert chat.say("The third", print, 10) == fresh.say("The third", print, 10)
    assert chat.reused_tokens > 50
    assert fresh.reused_tokens == 0


def test_chat_at_a_terminal_has_commands_and_a_pipe_is_one_message(command, checkpoint):
    chat = "chat", checkpoint("falcon_h1"), "--max-new-tokens", 5
    typed = "A question that is long enough\\\nto keep\n\n/help\nTwo\n/clear\n/nonsense\nThree\n"
    status, out, errors = command(*chat, typed=typed, terminal=True)
    assert status == 0
    assert errors.count("starts afresh") == errors.count("there is no command /nonsense") == 1
    assert errors.count("tokens from the cache") == 3
    assert errors.count("[0 tokens from the cache") == 2
    _, piped, errors = command(*chat, typed="A question that is long enough\nto keep\n")
    assert errors.count("tokens from the cache") == 1
    assert out.removeprefix(">   ").startswith(piped)


def test_chat_samples_as_the_checkpoint_says(command, own_checkpoint):
    folder = own_checkpoint("granitemoe")

    def reply(*flags):
        return command("chat", folder, "--max-new-tokens", 12, "--seed", 1, *flags, typed="Hi")[1]

    greedy = reply()
    sampled = reply("--temperature", 3, "--top-k", 9)
    (folder / "generation_config.json").write_text(json.dumps(dict(do_sample=True, temperature=3.0, top_k=9)))
    assert reply() == sampled != greedy == reply("--temperature", 0)


def test_the_prompt_may_come_from_anywhere_and_the_reply_as_json(command, checkpoint, tmp_path):
    folder = checkpoint("glm4_moe")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer("<|system|>Be brief.<|user|>One\nTwo<|assistant|>", return_tensors="pt")
    expected = tokenizer.decode(stock(folder).generate(**inputs, max_new_tokens=6)[0, -6:], skip_special_tokens=True)
    (tmp_path / "prompt.txt").write_bytes(b"\xef\xbb\xbfOne\r\nTwo")
    flags = "--system", "Be brief.", "--max-new-tokens", 6, "--json"
    for source in ([], ["--prompt", "-"], ["One\nTwo"], ["--file", tmp_path / "prompt.txt"]):
        report = json.loads(command("generate", folder, *flags, *source, typed="One\nTwo")[1])
        assert (report["content"], report["finish_reason"]) == (expected, "length")
        assert (report["prompt_tokens"], report["new_tokens"]) == (inputs.input_ids.shape[1], 6)


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_with_no_limit_a_reply_runs_to_its_end_or_the_contexts(command, own_checkpoint, flags):
    folder = tiny.edit_config(own_checkpoint("granitemoe"), max_position_embeddings=300)
    _, out, errors = command("generate", folder, "--prompt", "Hi", "--json", *flags)
    assert json.loads(out)["prompt_tokens"] + json.loads(out)["new_tokens"] == 300
    assert "stopped at the end of the context" in errors


def test_version(command):
    assert command("--version")[:2] == (0, f"moezoo {moezoo.__version__}\n")


def test_threads_reach_the_kernels_and_torch(command, checkpoint, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | dict(MOEZOO_THREADS="1"))
    counts = []
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    errors = command("generate", checkpoint("granitemoe"), "--prompt", "Hi", "--max-new-tokens", 2, "--threads", 3)[2]
    assert ", 3 threads" in errors and counts == [3]
    assert json.loads(command("--threads", 5, "info", "--json")[1])["threads"] == 5
    assert command("info", "--threads", 0)[0] == 2
    for name in ("chat", "serve", "convert", "verify", "perplexity", "bench"):
        assert "--threads" in command(name, "--help")[1]


def test_every_level_of_effort_is_taken_and_listed(command, checkpoint):
    generate = "generate", checkpoint("granitemoe"), "--prompt", "Hi", "--max-new-tokens", 1, "--reasoning-effort"
    refusal = command(*generate, "some")[0]
    for level in EFFORTS:
        assert level in refusal and command(*generate, level)[0] == 0


def test_a_reasoning_model_runs_past_256_tokens_and_can_be_told_not_to_think(command, tmp_path):
    folder = tiny.glm4_moe(tmp_path, vocab_size=dialects.VOCABULARY)
    tokenizer = dialects.tokenizer("glm")
    tokenizer.save_pretrained(folder)
    tensors = tiny.read(folder)
    tensors["lm_head.weight"][256:] = 0  # so it never ends its turn or its thought
    tiny.store(folder, tensors)
    thinking = json.loads(command("generate", folder, "--prompt", "Hi", "--json")[1])
    assert thinking["prompt_tokens"] + thinking["new_tokens"] == 512
    assert thinking["reasoning"] and not thinking["content"]
    direct = json.loads(command("generate", folder, "--prompt", "Hi", "--json", "--no-think", "--max-new-tokens", 9)[1])
    assert direct["content"] and not direct["reasoning"]
    flags = "--json", "--thinking-budget", 20, "--max-new-tokens", 40
    brief = json.loads(command("generate", folder, "--prompt", "Hi", *flags)[1])
    assert brief["content"] and 0 < len(brief["reasoning"]) <= 20  # a token is a byte
    assert thinking["reasoning"].startswith(brief["reasoning"][:-3])


def test_reasoning_is_shown_apart_from_the_answer(capsys):
    template = Template(dialects.tokenizer("harmony"))
    streamer = ReplyStreamer(ReplyStream.after(template, ""), template.end_tokens(None), Printer())
    reply = (
        "<|channel|>analysis<|message|>Two and two.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>"
    )
    streamer.put(torch.tensor([[1, 2]]))
    for token in template.vocabulary.encode(reply):
        streamer.put(torch.tensor([token]))
    streamer.end()
    assert tuple(capsys.readouterr()) == ("Four.", "[reasoning] Two and two.\n")


@pytest.fixture
def pictures(tmp_path):
    """Two of them, and the flags that name their files."""
    images = seeing.picture(22, 13), seeing.picture(9, 26, 1)
    for number, image in enumerate(images):
        image.save(tmp_path / f"{number}.png")
    return images, ["--image", tmp_path / "0.png", "--image", tmp_path / "1.png"]


def test_generate_shows_its_images_before_the_message(command, pictures, tmp_path, tmp_path_factory):
    (images, flags), folder = pictures, seeing.checkpoint(tmp_path_factory)
    tokenizer = moezoo.load_tokenizer(folder)
    user, *rest = tokenizer.encode("<|user|>Which?<|assistant|></think>")
    given = seeing.inputs([user, *images, *rest])
    ends = Template(tokenizer).end_tokens(None)
    new = stock(folder).generate(**given, max_new_tokens=8, eos_token_id=ends)[0, given["input_ids"].shape[1] :]
    mmproj = seeing.stored_gguf("mmproj-seeing-F32", tmp_path).rename(tmp_path / "tower")
    for model in ([folder], [seeing.stored_gguf("seeing-F32", tmp_path), "--mmproj", mmproj]):
        options = "--no-think", "--max-new-tokens", 8, "--backend", "torch", "--json"
        report = json.loads(command("generate", *model, "Which?", *flags, *options)[1])
        assert (report["prompt_tokens"], report["new_tokens"]) == (given["input_ids"].shape[1], 8)
        assert report["content"] == moezoo.load_tokenizer(model[0]).decode(new, skip_special_tokens=True).strip()


def test_a_useless_image_is_refused_before_the_load(command, checkpoint, pictures, tmp_path, monkeypatch):
    monkeypatch.setattr("moezoo.cli.text.from_pretrained", None)
    (tmp_path / "notes.txt").write_text("Hi")
    for flags, message in [
        (pictures[1], "this model cannot see images: moezoo runs only the text model"),
        (["--image", tmp_path / "none.png"], "none.png: No such file"),
        (["--image", tmp_path / "notes.txt"], "notes.txt cannot be used: it is not a PNG"),
    ]:
        assert message in command("generate", checkpoint("glm4_moe"), "Hi", *flags)[0]


@pytest.mark.extended
def test_ranks_generate_from_images(pictures, tmp_path_factory):
    arguments = "-m", "moezoo", "generate", seeing.checkpoint(tmp_path_factory), "Hi", *pictures[1], "--no-think"
    one, two = (python(*arguments, "--backend", "torch", "--max-new-tokens", 8, "--ranks", count) for count in (1, 2))
    assert (two.returncode, two.stdout) == (0, one.stdout) and one.stdout.strip()


def test_the_example_on_the_page_about_images_runs(tmp_path, tmp_path_factory, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    seeing.picture(22, 13).save("photo.jpg")
    code = re.search(r"```py\n(.*?)```", (ROOT / "docs/images.md").read_text(), re.DOTALL)[1]
    exec(code.replace("zai-org/GLM-5.3-Flash", str(seeing.checkpoint(tmp_path_factory))), {})
    assert capsys.readouterr().out.strip()
