"""One model shared among ranks, which talk on loopback only."""

import itertools
import json
import os

import pytest
import quantized
import torch
from helpers import ROOT, assert_close, load, prompt, python
from launching import LOOPBACK, free_port, run_ranks
from quantized import quantized_pair

from moezoo.loaders.convert import convert
from moezoo.loaders.files import File
from moezoo.loaders.load import Storage
from moezoo.loaders.safetensors import Checkpoint
from moezoo.parallel import numa
from moezoo.parallel.heads import rank_heads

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


@pytest.fixture(scope="module")
def every_mixer(checkpoint, tmp_path_factory):
    """With heads that three ranks can share: in whole groups of keys, and in parts of a group."""
    latent = dict(num_attention_heads=4, num_key_value_heads=4, v_head_dim=32)
    mamba = dict(mamba_d_ssm=128, mamba_n_heads=8, mamba_d_head=16, head_dim=32)
    glm = checkpoint("glm4_moe", head_dim=32, num_attention_heads=6, num_key_value_heads=3, moe_intermediate_size=96)
    convert(glm, int4 := tmp_path_factory.mktemp("int4"), Storage("int4"))
    return [
        (checkpoint("granitemoe", hidden_size=128, intermediate_size=192), dict(quantize="int8")),
        (checkpoint("gpt_oss", head_dim=32), dict(backend="torch")),
        (int4, {}),
        (checkpoint("glm4_moe_lite", **latent), dict(quantize="int8")),
        (checkpoint("glm_moe_dsa", mtp=True, **latent), dict(mtp=True, gpu_experts=3)),
        (checkpoint("glm5_next", linear_head_dim=32, **latent), {}),
        *((checkpoint("falcon_h1", mamba_n_groups=groups, **mamba), {}) for groups in (1, 4)),
    ]


def other_mixers(checkpoint):
    latent = dict(num_attention_heads=4, num_key_value_heads=4, v_head_dim=32)
    return [
        (checkpoint("qwen3_5_moe", head_dim=32, moe_intermediate_size=96, mtp=True), dict(mtp=True, gpu_experts=3)),
        (
            checkpoint("qwen3_next", head_dim=32, linear_num_key_heads=3, moe_intermediate_size=96),
            dict(quantize="int8"),
        ),
        (checkpoint("gemma4", head_dim=32, moe_intermediate_size=96), {}),
        (checkpoint("minimax_m2", head_dim=32), {}),
        (checkpoint("nemotron_h", head_dim=32, mamba_head_dim=32, moe_latent_size=32, moe_intermediate_size=96), {}),
        (checkpoint("granitemoehybrid", hidden_size=128, intermediate_size=96), {}),
        (checkpoint("deepseek_v32", **latent), {}),
    ]


@pytest.mark.parametrize("count", [pytest.param(2, marks=pytest.mark.extended), 3])
def test_ranks_give_one_process_logits_and_agree_on_samples(every_mixer, every_format, checkpoint, tmp_path, count):
    if count == 2:  # the extended run
        every_mixer = every_mixer + other_mixers(checkpoint)
    jobs = [*every_mixer, *every_format, (checkpoint("falcon_h1"), {})]
    listed = json.dumps([(str(folder), options) for folder, options in jobs])
    for status, errors in run_ranks(count, ROOT / "tests/support/rank_worker.py", listed, tmp_path):
        assert status == 0, errors[-3000:]
    by_job = list(zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(count)), strict=True))
    for index, ((folder, options), ranks) in enumerate(zip(jobs, by_job, strict=True)):
        alone = load(folder, **options)
        torch.manual_seed(0)
        sampled = alone.generate(prompt(1, 5), attention_mask=torch.ones(1, 5), do_sample=True, max_new_tokens=5)
        for rank in ranks:
            assert_close(rank["logits"], alone(prompt(2, 20)).logits)
            assert torch.equal(rank["sampled"], sampled) and rank["shared"] == index % 2
        for name, tensor in alone.state_dict().items() if index < len(every_mixer) else ():
            if name.endswith(("o_proj.weight", "out_proj.weight", "embed_tokens.weight", "lm_head.weight")):
                assert sum(rank["bytes"][name] for rank in ranks) == tensor.nbytes, name
    assert (
        max(sum(rank["bytes"].values()) for rank in by_job[0])
        < 0.55 * load(jobs[0][0], **jobs[0][1]).get_memory_footprint()
    )
    assert all({"q_proj", "gate_proj", "up_proj", "lm_head"} <= set(rank["mapped"]) for rank in by_job[2])


def test_every_head_goes_to_one_rank_with_its_keys():
    for groups, size, width, ranks in itertools.product((1, 2, 3, 8), (1, 2, 5, 12), (8, 48, 64), (2, 3, 4, 8)):
        shares = [rank_heads(groups, groups * size, width, rank, ranks) for rank in range(ranks)]
        if None in shares:
            assert not any(shares) and (width < 64 or size < ranks)
            continue
        owned = [range(groups * size)[heads] for heads, _ in shares]
        assert all(owned) and [head for heads in owned for head in heads] == list(range(groups * size))
        assert all(
            {head // size for head in heads} == set(range(groups)[own])
            for heads, (_, own) in zip(owned, shares, strict=True)
        )


@pytest.mark.parametrize(
    ("shared", "fate", "message"),
    [("1", "die", "rank 1 has stopped"), ("1", "stall", "within 1.5 s"), ("0", "die", "another rank has stopped")],
)
@pytest.mark.extended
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
    assert shared.stderr.count("give the command --ranks 2") == 1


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
    assert "moezoo serve ... --ranks 2" in numa.advice("serve", tmp_path)
    assert numa.advice("serve", tmp_path / "node0") is None

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    with pytest.warns(UserWarning, match="could not bind"):
        assert numa.bind_to_node(0, 2, tmp_path) is None
