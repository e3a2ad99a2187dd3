"""Every command with every flag, and the environment variables."""

import functools
import io
import json
import runpy
import shutil
import socket
import sys
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from helpers import ROOT, assert_close, load, prompt, python, stock

import moezoo

ISAS = ["portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16"]
LOADING = "--quantize --backend"
DECODING = f"{LOADING} --max-new-tokens --temperature --top-p --top-k --seed --device --gpu-experts --mtp"
FLAGS = {
    "generate": f"{DECODING} --prompt --raw --expert-parallel",
    "chat": f"{DECODING} --system",
    "convert": "--quantize",
    "verify": f"{LOADING} --reference --text --tokens --json",
    "inspect": "--json",
    "bench": f"{LOADING} --prompt-tokens --new-tokens --repeats --json",
    "info": "--json",
}


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def command(monkeypatch, capsys):
    """command(*arguments) runs `python -m moezoo` in this process, checks its status, and returns standard output."""

    def run(*arguments, typed=None, status=0):
        monkeypatch.setattr(sys, "argv", ["moezoo", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", typed or io.StringIO())
        capsys.readouterr()
        code = 0
        try:
            runpy.run_module("moezoo", run_name="__main__")
        except SystemExit as end:
            code = 1 if isinstance(end.code, str) else end.code or 0
        out, errors = capsys.readouterr()
        assert code == status, errors
        return out

    threads = torch.get_num_threads()
    verbosity = transformers.logging.get_verbosity()
    yield run
    torch.set_num_threads(threads)
    transformers.logging.set_verbosity(verbosity)


@pytest.fixture
def folder(checkpoint):
    return checkpoint("glm4_moe", mtp=True)


@functools.cache
def answer(folder, text, quantize=None):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = moezoo.from_pretrained(folder, quantize=quantize) if quantize else stock(folder)
    new = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=6)[0, -6:]
    return tokenizer.decode(new, skip_special_tokens=True).strip()


@pytest.fixture(params=["generate", "chat"])
def ask(request, command, folder):
    def ask(*flags):
        message = ["--prompt", "Hi there"] if request.param == "generate" else []
        typed = io.StringIO("Hi there")
        return command(request.param, folder, *message, "--max-new-tokens", 6, *flags, typed=typed).strip()

    return ask


@pytest.mark.parametrize("name", FLAGS)
def test_help_lists_the_command_and_its_flags(command, name):
    assert name in command("--help")
    assert set(FLAGS[name].split()) <= set(command(name, "--help").split())
    assert command(name, "-h") == command(name, "--help")


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--backend torch --temperature 0",
        "--backend native --mtp",
        "--backend auto --device cpu --gpu-experts 2",
        "--top-k 1 --temperature 5",
        "--top-p 0.001",
    ],
)
def test_flags_that_keep_the_greedy_answer(ask, folder, flags):
    assert ask(*flags.split()) == answer(folder, "<|user|>Hi there<|assistant|>")


def test_quantize(ask, folder):
    assert ask("--quantize", "int4") == answer(folder, "<|user|>Hi there<|assistant|>", "int4")


def test_a_seed_repeats_a_sample(ask):
    first = ask("--temperature", 1.5, "--seed", 1)
    assert ask("--temperature", 1.5, "--seed", 1) == first
    assert ask("--temperature", 1.5, "--seed", 2) != first


def test_raw(command, folder):
    out = command("generate", folder, "--prompt", "Hi there", "--max-new-tokens", 6, "--raw")
    assert out.strip() == answer(folder, "Hi there")


def test_a_conversation_at_a_terminal(command, folder):
    turns = Terminal("One\nTwo\n/clear\nOne\n/exit\nUnread\n")
    out = command("chat", folder, "--system", "Be brief.", "--max-new-tokens", 6, typed=turns)
    opening = "<|system|>Be brief.<|user|>One<|assistant|>"
    first = answer(folder, opening)
    second = answer(folder, f"{opening}{first}<|user|>Two<|assistant|>")
    assert out.replace("> ", "").split() == f"{first} {second} {first}".split()


def test_a_mistake_fails_and_prints_no_result(command, folder, tmp_path):
    assert command("generate", tmp_path, "--prompt", "Hi", status=1) == ""
    assert command("convert", folder, folder, status=1) == ""


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_convert(command, folder, tmp_path, quantize):
    out = tmp_path / "out"
    command("convert", folder, out, *(["--quantize", quantize] if quantize else []))
    assert (out / "moezoo.safetensors.index.json").exists()
    assert (out / "tokenizer.json").exists()
    assert_close(load(out, mtp=True)(prompt()).logits, load(folder, quantize=quantize)(prompt()).logits)


def test_verify(command, checkpoint, own_checkpoint):
    right = checkpoint("granitemoe")
    flags = ["--quantize", "int8", "--backend", "torch", "--text", "Seven up", "--tokens", 6, "--json"]
    facts = json.loads(command("verify", right, *flags))
    assert facts["ok"] is True
    assert facts["tokens"] == 6
    assert facts["quantization_loss"]["mean_kl"] > 0
    assert {"first_divergence", "near_ties", "model", "reference", "checks", "quality", "notes"} <= set(facts)
    wrong = tiny.edit_config(own_checkpoint("granitemoe"), attention_multiplier=0.5)
    assert "model.layers.0.self_attn" in command("verify", wrong, "--reference", right, "--tokens", 6, status=1)


def test_inspect(command, checkpoint):
    folder = checkpoint("granitemoe")
    total = stock(folder).num_parameters()
    facts = json.loads(command("inspect", folder, "--json"))
    expected = dict(
        model_type="granitemoe",
        layers=3,
        hidden_size=64,
        vocab_size=256,
        total_parameters=total,
        active_parameters=total - 3 * 5 * 3 * 64 * 48,  # layers, idle experts, matrices, their size
        headers_checked=True,
        stored_formats={"float32": total},
        cache_bytes_per_token=3 * 2 * 32 * 2,  # layers, keys and values, their width, 16 bits
    )
    assert {name: facts[name] for name in expected} == expected
    assert sum(facts["layer_kinds"].values()) == 3
    memory = facts["memory_bytes"]
    assert memory["int4"] < memory["int8"] < memory["bfloat16"] < memory["float32"] == memory["as stored"] == 4 * total
    assert facts["fits"] == dict.fromkeys(memory, True)
    assert facts["available_bytes"] > 4 * total
    assert "granitemoe" in command("inspect", folder)


def test_bench(command, folder):
    flags = ["--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 2]
    facts = json.loads(command("bench", folder, *flags, "--quantize", "int8", "--backend", "native", "--json"))
    info = json.loads(command("info", "--json"))
    assert all(facts[name] == info[name] for name in ("cpu", "isa", "threads"))
    assert facts["prompt_tokens"] == 8
    assert facts["new_tokens"] == 2
    for work in ("prefill", "decode"):
        low, high = facts[f"{work}_range"]
        assert 0 < low <= facts[f"{work}_tokens_per_second"] <= high
    assert facts["peak_memory_bytes"] > facts["weight_bytes_per_token"] > 0
    read = facts["decode_tokens_per_second"] * facts["weight_bytes_per_token"]
    assert facts["decode_share_of_bandwidth"] == pytest.approx(read / facts["memory_bandwidth_bytes_per_second"])
    assert "decode" in command("bench", folder, *flags, "--backend", "torch")


def test_info(command):
    facts = json.loads(command("info", "--json"))
    assert facts["version"] == moezoo.__version__
    assert facts["transformers"] == transformers.__version__
    assert torch.__version__.startswith(facts["torch"])
    assert facts["isa"] in facts["usable_isas"]
    assert facts["cpu"]
    assert facts["threads"] >= 1
    assert set(tiny.FAMILIES) <= set(facts["families"])
    assert facts["isa"] in command("info")


@pytest.mark.parametrize("isa", [*ISAS, "nonsense"])
def test_moezoo_isa(command, folder, monkeypatch, isa):
    usable = json.loads(command("info", "--json"))["usable_isas"]
    assert "portable" in usable
    monkeypatch.setenv("MOEZOO_ISA", isa)
    if isa in usable:
        assert json.loads(command("info", "--json"))["isa"] == isa
        assert_close(load(folder)(prompt()).logits, stock(folder)(prompt()).logits)
    else:
        with pytest.raises(ValueError, match="MOEZOO_ISA"):
            load(folder)


def test_moezoo_threads(command, folder, monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setenv("MOEZOO_THREADS", "3")
    assert_close(load(folder)(prompt()).logits, stock(folder)(prompt()).logits)
    assert torch.get_num_threads() == threads
    assert json.loads(command("info", "--json"))["threads"] == 3


@pytest.mark.parametrize("variable", ["MOEZOO_THREADS", "MOEZOO_RANK_TIMEOUT"])
def test_a_bad_variable_is_named(folder, monkeypatch, variable):
    monkeypatch.setenv(variable, "nonsense")
    with pytest.raises(ValueError, match=variable):
        load(folder, expert_parallel=variable == "MOEZOO_RANK_TIMEOUT")


@pytest.fixture
def without_kernels(tmp_path):
    """A folder with the package in it, built with MOEZOO_NO_KERNELS=1 and no compiler."""
    shutil.copytree(ROOT / "moezoo", tmp_path / "moezoo", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    environment = dict(CC="/no/compiler", MOEZOO_NO_KERNELS="1")
    built = python("setup.py", "-q", "build", "--build-lib", "lib", cwd=tmp_path, env=environment)
    assert built.returncode == 0, built.stderr
    return tmp_path / "lib"


def test_moezoo_no_kernels_needs_no_compiler(without_kernels):
    assert (without_kernels / "moezoo/__init__.py").exists()
    assert not list(without_kernels.rglob("*.so"))


@pytest.mark.extended
def test_two_ranks_on_loopback(folder, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    environment = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, GLOO_SOCKET_IFNAME="lo")
    environment |= dict(WORLD_SIZE="2", OMP_NUM_THREADS="1")
    torch.save(prompt(), tmp_path / "ids.pt")
    result = python(Path(__file__).parent / "two_ranks.py", folder, tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip() == answer(folder, "<|user|>Hi there<|assistant|>")  # once: only the first prints
    for rank in range(2):
        for shared_memory in "01":
            assert_close(torch.load(tmp_path / f"{rank}-{shared_memory}.pt"), stock(folder)(prompt()).logits)
    assert 1 < float((tmp_path / "waited").read_text()) < 30
