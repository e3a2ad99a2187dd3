"""The Python in the release's README and docs, run on tiny checkpoints."""

from pathlib import Path
from unittest import mock

import plain
import pytest
import torch
from helpers import GRANITE, assert_close, stock

from moezoo.models.family import FAMILIES

EXAMPLES = Path(__file__).parent / "examples"


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    """run(page) -> the variables that the page's examples leave"""

    def run(page):
        code = (EXAMPLES / f"{page}.txt").read_text()
        code = code.replace(GRANITE, str(checkpoint("granitemoe")))
        code = code.replace("zai-org/GLM-4.7-Flash", str(checkpoint("glm4_moe_lite", mtp=True)))
        scope = {}
        exec(code.replace('"cuda"', '"cpu"'), scope)
        return scope

    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(FAMILIES):  # one page registers a family
        yield run


def test_readme(run, capsys):
    run("readme")
    out = capsys.readouterr().out
    assert out.startswith("The capital of Norway is")
    assert len(out) > len("The capital of Norway is") + 12


def test_generation(run):
    scope = run("generation")
    whole = scope["model"].generate(**scope["inputs"], max_new_tokens=16)
    assert torch.equal(scope["more"], whole)
    assert (len(scope["first"].tokens), len(scope["second"].tokens)) == (8, 8)
    assert scope["reply"].reasoning == "I should call."
    assert scope["reply"].tool_calls[0].name == "dial"
    assert scope["reply"].tool_calls[0].arguments == {"number": "112"}
    assert scope["parser"].reply.reasoning == "Easy."
    assert scope["parser"].reply.content == "4"


def test_fine_tuning(run, capsys):
    scope = run("fine-tuning")
    first, _, last = map(float, capsys.readouterr().out.split())
    assert last < first
    with torch.no_grad():
        assert_close(scope["tuned"](scope["ids"]).logits, scope["model"].eval()(scope["ids"]).logits)


def test_verify(run, capsys):
    run("verify")
    assert capsys.readouterr().out == "False model.layers.2.self_attn\n"


def test_looking_inside(run, checkpoint, tmp_path, capsys):
    scope = run("looking-inside")
    assert scope["routing"].ids[0].shape == (20, 3)
    assert (tmp_path / "load.png").read_bytes().startswith(b"\x89PNG")
    assert scope["maps"][0].shape[2:] == (20, 20) and (tmp_path / "pruned/config.json").exists()
    assert "Water boils at" in capsys.readouterr().out
    x = plain.random("x", 1, 4, 64).bfloat16()
    with torch.no_grad():
        ours = scope["stock"].model.layers[0].block_sparse_moe(x)
        theirs = stock(checkpoint("granitemoe")).model.layers[0].block_sparse_moe(x.float())
    assert_close(ours.float(), theirs, 0.03)


def test_large_models(run):
    scope = run("large-models")
    assert scope["out"].sequences.shape == (1, 36)
    assert 0 <= scope["out"].draft_acceptance <= 1
    assert scope["placed"](scope["ids"]).logits.shape == (1, 20, 256)


def test_adding_a_family(run):
    assert run("adding-a-family")["report"].ok
