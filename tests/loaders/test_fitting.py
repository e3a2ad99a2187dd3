"""`convert --size` and `--calibration`."""

import json
import random
import shutil
import sys

import pytest
import tiny
import torch
from helpers import FAMILIES, load, prompt, python, quick_for

import moezoo
from moezoo.cli import main
from moezoo.errors import CheckpointError
from moezoo.formats.feedback import round_matrix
from moezoo.formats.quantize import quantize
from moezoo.layers import Experts
from moezoo.loaders import memory, write
from moezoo.loaders.convert import convert
from moezoo.loaders.fitting import sizes, text
from moezoo.loaders.fitting.fit import Goal
from moezoo.loaders.fitting.layers import LayerByLayer
from moezoo.loaders.fitting.sensitivity import measure_costs
from moezoo.loaders.fitting.statistics import Statistics
from moezoo.loaders.load import Storage
from moezoo.loaders.opening import open_checkpoint

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "dog", "ran", "far", ",", "."]


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


TEXT = words(260)


@pytest.fixture(autouse=True)
def short_windows(monkeypatch):
    monkeypatch.setattr(text, "WINDOW", 24)
    monkeypatch.setattr(text, "MOST_WINDOWS", 16)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def least_size(folder):
    with pytest.raises(ValueError, match="the least is --size") as refusal:
        convert(folder, folder.parent / "never", Storage(), goal=Goal(1))
    assert not list(folder.parent.glob("never*"))
    return sizes.parse_size(str(refusal.value).rpartition(" ")[2])


@torch.no_grad()
def divergence(source, folder, ids):
    right, ours = (moezoo.from_pretrained(own)(ids).logits.log_softmax(-1) for own in (source, folder))
    return float((right.exp() * (right - ours)).sum(-1).mean())


@pytest.mark.parametrize("family", quick_for("granitemoe", "gpt_oss", "glm_moe_dsa", among=FAMILIES))
def test_a_fitted_model_is_within_its_size_and_its_kl_is_the_one_printed(checkpoint, tmp_path, family):
    source = checkpoint(family)
    size = int(1.5 * least_size(source))
    outcome = convert(source, tmp_path / "out", Storage(), goal=Goal(size, TEXT))
    assert 0.75 * size < size_of(tmp_path / "out") == outcome.size <= size
    assert len({format for _, format in outcome.mix}) > 2
    held_out = text.windows_of(TEXT, moezoo.load_tokenizer(source), tiny.VOCAB_SIZE).held_out
    assert outcome.mean_kl == pytest.approx(divergence(source, tmp_path / "out", held_out), rel=0.05)


def test_the_text_beats_the_rule_and_more_bytes_beat_fewer(checkpoint, tmp_path):
    source = checkpoint("granitemoe")
    least, ids = least_size(source), torch.tensor([moezoo.load_tokenizer(source).encode(words(200, seed=1))[:480]])
    found = []
    for number, goal in enumerate([Goal(least), Goal(least, TEXT), Goal(2 * least, TEXT), Goal(100 * least, TEXT)]):
        convert(source, tmp_path / str(number), Storage(), goal=goal)
        assert size_of(tmp_path / str(number)) <= goal.size
        found.append(divergence(source, tmp_path / str(number), ids.view(-1, 24)))
    assert 0.9 * found[0] > found[1] > 3 * found[2] and found[3] == 0
    assert moezoo.verify(tmp_path / "2", source).ok


def test_the_measured_cost_is_the_kl_that_rounding_one_matrix_adds(checkpoint, tmp_path):
    """The oracle adds noise to that matrix alone, with 100 times the variance of int8's, which has no feedback."""
    folder, ids = checkpoint("falcon_h1"), prompt(16, 24)
    with torch.no_grad():
        costs = measure_costs(LayerByLayer(*open_checkpoint(folder).plan()[:2]), [ids], tmp_path)
        model = load(folder)
        right = model(ids).logits.log_softmax(-1)
        for name in (
            "model.layers.0.mlp.down_proj",
            "model.layers.1.self_attn.v_proj",
            "lm_head",
            "model.embed_tokens",
        ):
            weight = model.get_submodule(name).weight
            before, added = weight.clone(), 0
            variances = 100 * (quantize(before, "int8").values() - before).square().mean(1, keepdim=True)
            for seed in range(8):
                noise = torch.randn(before.shape, generator=torch.Generator().manual_seed(seed))
                weight.copy_(before + noise * variances.sqrt())
                added += (right.exp() * (right - model(ids).logits.log_softmax(-1))).sum(-1).mean() / 8
            weight.copy_(before)
            assert 0.5 < 100 * costs[f"{name}.weight"]["int8"] / added < 1.6, name


def test_an_expert_gets_its_own_tokens_and_one_that_got_none_its_layers():
    experts = Experts(3, 32, 32).requires_grad_(False)
    x = torch.randn(4000, 32) * torch.where(torch.arange(4000)[:, None] % 2 == torch.arange(32) // 16, 10, 1)
    statistics = Statistics(experts)
    with statistics.gathering():
        experts(x, (torch.arange(4000) % 2)[:, None], torch.ones(4000, 1))

    def cost_of_the_first_half(expert):
        feedback = statistics.moments(experts.up_proj, expert).feedback
        return feedback.loss(torch.eye(32)[:16]) / feedback.loss(torch.eye(32))

    assert cost_of_the_first_half(0) > 0.75 > 0.25 > cost_of_the_first_half(1)
    assert cost_of_the_first_half(2) == pytest.approx(0.5, abs=0.02)
    assert statistics.moments(experts.up_proj, 2).is_seldom and statistics.moments(experts.down_proj, 2) is None


def test_a_down_projection_makes_up_for_the_rounding_before_it():
    experts = Experts(2, 64, 64, bias=True).requires_grad_(False)
    for parameter in experts.parameters():
        parameter.normal_(0, 0.2)
    known, new = (torch.randn(8000, 4) @ torch.randn(4, 64)).split(4000)  # real inputs, too, have few strong directions
    statistics = Statistics(experts)
    with statistics.gathering():
        experts(known, (torch.arange(4000)[:, None] >= 10).long(), torch.ones(4000, 1))
    rounded = {own: round_matrix(own.weight[1], "nl2", None).pack() for own in (experts.gate_proj, experts.up_proj)}
    assert statistics.moments(experts.down_proj, 0, rounded).correction is None  # ten tokens are too few
    correction = statistics.moments(experts.down_proj, 1, rounded).correction

    def outputs():
        return experts(new, torch.ones(4000, 1, dtype=torch.long), torch.ones(4000, 1))

    right = outputs()
    for matrix, weight in rounded.items():
        matrix.weight[1] = weight.dequantize()
    uncorrected = (outputs() - right).square().mean()
    experts.down_proj.weight[1] += experts.down_proj.weight[1] @ correction
    assert (outputs() - right).square().mean() < 0.5 * uncorrected


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_resumes_and_gives_the_same_bytes(checkpoint, tmp_path, monkeypatch):
    source = checkpoint("glm4_moe", mtp=True)
    goal = Goal(int(1.4 * least_size(source)), TEXT)
    expected = convert(source, tmp_path / "whole", Storage(), goal=goal)
    original, written = write.Contents.write, []

    def failing(contents, path, **options):
        written.append(path.name)
        if len(written) == 3:
            raise KeyboardInterrupt
        original(contents, path, **options)

    monkeypatch.setattr(write.Contents, "write", failing)
    with pytest.raises(KeyboardInterrupt):
        convert(source, tmp_path / "resumed", Storage(), goal=goal)
    with pytest.raises(FileExistsError, match="other options"):
        convert(source, tmp_path / "resumed", Storage(), goal=Goal(goal.size, words(260, seed=1)))
    assert convert(source, tmp_path / "resumed", Storage(), goal=goal) == expected
    assert files_of(tmp_path / "resumed") == files_of(tmp_path / "whole") and len(written) == len(set(written)) + 1
    model = load(tmp_path / "resumed", mtp=True)
    assert model.generate(prompt(), max_new_tokens=4, use_mtp=True).shape == (1, 44)


def test_a_quantised_source_is_kept_where_there_is_room(checkpoint, tmp_path):
    source = checkpoint("gpt_oss", intermediate_size=128, mxfp4=True)
    for size, formats in [(10**9, {"mxfp4"}), (least_size(source), {"nl2", "nl3"})]:
        outcome = convert(source, tmp_path / str(size), Storage(), goal=Goal(size))
        assert {format for role, format in outcome.mix if role == "routed experts"} <= formats and outcome.size <= size


def test_a_weight_that_is_not_finite_is_named(own_checkpoint, tmp_path):
    folder = own_checkpoint("granitemoe")
    tensors = tiny.read(folder)
    tensors["model.layers.1.self_attn.o_proj.weight"][3, 3] = torch.nan
    tiny.store(folder, tensors)
    for number, own in enumerate([None, TEXT]):
        with pytest.raises(CheckpointError, match="layers.1.self_attn.o_proj.weight|overflows"):
            convert(folder, tmp_path / str(number), Storage(), goal=Goal(least_size(folder), own))


def run(monkeypatch, capsys, *arguments):
    """-> the exit message, standard output and standard error"""
    monkeypatch.setattr(sys, "argv", ["moezoo", *map(str, arguments)])
    threads = torch.get_num_threads()
    with pytest.raises(SystemExit) as end:
        main()
    torch.set_num_threads(threads)
    return end.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        (b"", (), "is empty"),
        (b"the cat sat", (), "needs at least 192"),
        ("caf\xe9 ".encode("latin-1") * 900, (), "not UTF-8"),
        (TEXT.encode("utf-16-le"), (), "not UTF-8"),
        (None, (), "there is no file"),
        (b"x", ("--size", "60"), "a number and a unit"),
        (b"x", ("--size", "1KB"), "the least is --size"),
        (b"x", ("--size", "1GB", "--quantize", "int4"), "not both"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(checkpoint, tmp_path, monkeypatch, capsys, data, flags, message):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    arguments = "convert", checkpoint("granitemoe"), tmp_path / "out", "--calibration", tmp_path / "text", *flags
    assert message in run(monkeypatch, capsys, *arguments)[0] and not list(tmp_path.glob("out*"))


def test_either_flag_works_alone_and_a_windows_file_gives_the_same_model(checkpoint, tmp_path, monkeypatch, capsys):
    start = "convert", checkpoint("granitemoe")
    code, out, errors = run(monkeypatch, capsys, *start, tmp_path / "ruled", "--size", "0.2 MB")
    assert (
        not code and out.strip() == str(tmp_path / "ruled") and "fixed rule" in errors and "routed experts: " in errors
    )
    lines = TEXT.replace(" . ", "\n")
    for name, data in dict(unix=lines.encode(), windows=lines.replace("\n", "\r\n").encode("utf-8-sig")).items():
        (tmp_path / "text").write_bytes(data)
        code, _, errors = run(monkeypatch, capsys, *start, tmp_path / name, "--calibration", tmp_path / "text")
        assert not code and "held-out tokens" in errors
    assert files_of(tmp_path / "unix") == files_of(tmp_path / "windows")


def test_a_model_that_does_not_fit_is_told_the_command_that_would(checkpoint, tmp_path, monkeypatch, capsys):
    folder = shutil.copytree(checkpoint("granitemoe"), tmp_path / "a model")
    available = 2 * least_size(folder)
    for module in (memory, sizes, sys.modules["moezoo.loaders.summary"]):
        monkeypatch.setattr(module, "available_memory", lambda: available)
    with pytest.raises(MemoryError, match=f"moezoo convert '{folder}' OUT --size") as error:
        moezoo.from_pretrained(folder)
    size = str(error.value).partition("--size ")[2].split()[0]
    assert f"--size {size} --calibration" in run(monkeypatch, capsys, "inspect", folder)[1]
    assert json.loads(run(monkeypatch, capsys, "inspect", folder, "--json")[1])["fitting_size"] == size
    assert convert(folder, tmp_path / "out", Storage(), goal=Goal(sizes.parse_size(size))).size < available


@pytest.mark.extended
def test_the_peak_memory_does_not_grow_with_the_layers(tmp_path, monkeypatch):
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")  # or freed blocks move each layer's peak by 100 MB
    (tmp_path / "text").write_text(words(4200))
    peaks = []
    every = dict(num_local_experts=4, num_experts_per_tok=4)  # or a layer's peak follows its busiest expert
    for layers in (2, 10):  # of 13 MB each
        options = dict(num_hidden_layers=layers, hidden_size=512, intermediate_size=512, **every)
        folder = tiny.add_tokenizer(tiny.FAMILIES["granitemoe"](tmp_path / str(layers), **options))
        code = f"""
from moezoo.cli.convert import convert, Path
convert("{folder}", Path("{folder}-out"), "int8", None, None, Path("{tmp_path}/text"))
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])"""
        peaks.append(int(python("-c", code).stdout.split()[-1]) / 1024)
    assert peaks[1] < peaks[0] + 40, peaks
