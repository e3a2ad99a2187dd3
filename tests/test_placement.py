"""Experts beside a device, and shared among ranks. Ranks talk on loopback only."""

import json
import os
import socket
import subprocess
import sys

import pytest
import quantized
import torch
from helpers import ROOT, assert_close, in_pieces, load, prompt, python
from quantized import quantized_pair

import moezoo
from moezoo.loaders.convert import convert
from moezoo.loaders.files import File
from moezoo.loaders.load import Storage
from moezoo.loaders.safetensors import Checkpoint
from moezoo.parallel import numa

LOOPBACK = dict(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
FAILING_RANK = """
import os, sys, time, torch
from moezoo.parallel.ranks import Ranks
ranks = Ranks()
ranks.meet()
ranks.sum(torch.ones(3))
if ranks.rank == 1:
    time.sleep(4 if sys.argv[1] == "stall" else 0)
    os._exit(3)
ranks.sum(torch.ones(3))
"""


@pytest.fixture(scope="module")
def every_format(checkpoint, tmp_path_factory):
    """(folder, options) for each weight format, source layout and kind of feed-forward."""
    glm, scratch = checkpoint("glm4_moe", moe_intermediate_size=160), tmp_path_factory.mktemp
    jobs = [(checkpoint("gpt_oss", intermediate_size=128, mxfp4=mxfp4), {}) for mxfp4 in (True, False)]
    jobs += [(glm, dict(dtype="bfloat16")), (glm, dict(quantize="int8")), (glm, dict(quantize="int4", backend="torch"))]
    jobs += [
        (quantized_pair(source, glm, scratch(source))[0], {})
        for source in ("fp8-128", "fp8-channel", "gptq-v2", "gptq-ordered")
    ]
    convert(jobs[-1][0], converted := scratch("converted"), Storage())
    convert(glm, int4 := scratch("int4"), Storage("int4"))
    return [*jobs, (converted, {}), (int4, {}), (checkpoint("granitemoe"), dict(dtype="float16"))]


@pytest.mark.parametrize(
    "device",
    ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))],
)
@pytest.mark.parametrize("gpu_experts", [None, 0, 3, 8, {1: [6, 2], 2: [7]}], ids=str)
def test_any_placement_gives_the_same_logits(every_format, device, gpu_experts):
    for folder, options in every_format:
        placed = load(folder, **(dict(backend="auto", device=device, gpu_experts=gpu_experts) | options))
        assert_close(in_pieces(placed, prompt(2, 20), [19, 1]).cpu(), load(folder, **options)(prompt(2, 20)).logits)
        assert placed.generate(prompt(1, 3), max_new_tokens=2).shape == (1, 5)


def test_a_routing_record_places_the_busiest_experts(checkpoint):
    model = load(checkpoint("glm4_moe"))
    with moezoo.record_routing(model) as routing:
        expected = model(prompt()).logits
    placed = load(checkpoint("glm4_moe"), gpu_experts=json.loads(json.dumps(routing.most_used(2))))
    experts = placed.model.layers[2].mlp.experts
    assert routing.load()[2][experts.is_on_device].sum() == routing.load()[2].topk(2).values.sum()
    assert (experts.on_device.count, experts.on_cpu.count) == (2, 6)
    assert placed.get_memory_footprint() == model.get_memory_footprint()
    with torch.inference_mode():
        assert_close(placed(prompt()).logits, expected)
    assert moezoo.verify(placed, tokens=20).ok


def test_tensors_go_to_the_device_and_the_cpus_experts_stay(checkpoint):
    model = moezoo.from_pretrained(checkpoint("gpt_oss", mxfp4=True), device="meta", gpu_experts=2, quantize="int8").to(
        "meta"
    )
    assert all(tensor.is_cpu == (".on_cpu." in name) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("value", "message"),
    [(9, "from 0 to 7"), ({0: [1]}, "layers with experts are"), ({1: [2, 2]}, "distinct"), (True, "must be")],
)
def test_bad_placements_are_refused(checkpoint, value, message):
    with pytest.raises(ValueError, match=f"gpu_experts.*{message}"):
        load(checkpoint("glm4_moe"), gpu_experts=value)


@pytest.mark.parametrize("source", quantized.SOURCES)
def test_a_rank_reads_only_its_rows(checkpoint, tmp_path, monkeypatch, source):
    folder = quantized_pair(source, checkpoint("glm4_moe", moe_intermediate_size=512), tmp_path)[0]
    item = next(item for item in Checkpoint(folder).plan()[1] if item.name.endswith(".experts.up_proj.weight"))
    sizes, read_into = [], File.read_into
    monkeypatch.setattr(
        File, "read_into", lambda s, buffer, at: sizes.append(buffer.nbytes) or read_into(s, buffer, at)
    )
    whole, whole_bytes = item.read_matrix(3).values(), sum(sizes)
    assert torch.equal(item.read_matrix(3, torch.arange(160, 320)).values(), whole[160:320])
    assert sum(sizes) - whole_bytes < 0.6 * whole_bytes or source.startswith(("gptq", "awq"))  # stored transposed


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def run_ranks(count, *arguments, **environment):
    """Without torchrun, which would stop the survivors itself. Returns each rank's (status, standard error)."""
    shared = os.environ | LOOPBACK | dict(WORLD_SIZE=str(count), MASTER_PORT=free_port()) | environment
    command = [sys.executable, *arguments]
    ranks = [
        subprocess.Popen(command, env=shared | dict(RANK=str(rank)), stderr=subprocess.PIPE, text=True)
        for rank in range(count)
    ]
    try:
        return [(rank.communicate(timeout=300)[1], rank.returncode)[::-1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.extended), 3])
def test_ranks_give_one_process_logits_and_agree_on_samples(every_format, checkpoint, tmp_path, count):
    jobs = [
        *every_format,
        (checkpoint("falcon_h1"), {}),
        (checkpoint("glm_moe_dsa", mtp=True), dict(mtp=True, gpu_experts=3)),
    ]
    for status, errors in run_ranks(
        count, ROOT / "tests/rank_worker.py", json.dumps([(str(folder), options) for folder, options in jobs]), tmp_path
    ):
        assert status == 0, errors
    by_job = list(zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(count)), strict=True))
    for index, ((folder, options), ranks) in enumerate(zip(jobs, by_job, strict=True)):
        alone = load(folder, **options)
        torch.manual_seed(0)
        sampled = alone.generate(prompt(1, 5), attention_mask=torch.ones(1, 5), do_sample=True, max_new_tokens=5)
        for rank in ranks:
            assert_close(rank["logits"], alone(prompt(2, 20)).logits)
            assert torch.equal(rank["sampled"], sampled) and rank["shared"] == index % 2
    whole = sum(t.nbytes for name, t in load(jobs[0][0]).state_dict().items() if ".experts." in name)
    assert max(rank["held"] for rank in by_job[0]) < 0.55 * whole


@pytest.mark.parametrize(
    ("shared", "fate", "message"),
    [("1", "die", "rank 1 has stopped"), ("1", "stall", "within 1.5 s"), ("0", "die", "another rank has stopped")],
)
def test_the_others_stop_when_a_rank_fails(shared, fate, message):
    timeout = "1.5" if fate == "stall" else "60"
    (status, errors), _ = run_ranks(
        2, "-c", FAILING_RANK, fate, MOEZOO_SHARED_MEMORY=shared, MOEZOO_RANK_TIMEOUT=timeout
    )
    assert status == 1 and "RankError" in errors and message in errors


@pytest.mark.extended
def test_torchrun_generates_and_only_the_first_rank_prints(checkpoint):
    command = ["-m", "moezoo", "generate", checkpoint("falcon_h1"), "--prompt", "Hello", "--max-new-tokens", "6"]
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    shared = python(*launcher, *command, "--expert-parallel", env=LOOPBACK)
    assert shared.returncode == 0, shared.stderr
    assert shared.stdout.strip() and shared.stdout == python(*command).stdout and shared.stderr.count("prefill") == 1


def test_expert_parallel_without_torchrun_says_so(checkpoint):
    with pytest.raises(ValueError, match="torchrun"):
        load(checkpoint("granitemoe"), expert_parallel=True)


def test_numa_binding(tmp_path, monkeypatch):
    assert numa.bind_to_node(0, 2, tmp_path) is None  # no information
    for node, cpus in {0: "0-1,4", 1: "", 10: "2-3,5-9"}.items():
        (tmp_path / f"node{node}").mkdir()
        (tmp_path / f"node{node}/cpulist").write_text(cpus + "\n")
    bound = []
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(6)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda thread, cpus: bound.append(thread))
    assert [numa.bind_to_node(rank, 2, tmp_path) for rank in (0, 1)] == [{0, 1, 4}, {2, 3, 5}] and os.getpid() in bound
    assert numa.bind_to_node(0, 1, tmp_path) is None

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    with pytest.warns(UserWarning, match="could not bind"):
        assert numa.bind_to_node(0, 2, tmp_path) is None
