"""Our models in other people's tools, and our experts in transformers' models."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import FAMILIES, assert_close, load, load_stock, prompt, stock

import moezoo
from moezoo.hf import plugin
from moezoo.ops.dispatch import Kernels


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
def test_pipeline(checkpoint, family, caplog):
    folder = checkpoint(family)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ours, theirs = (
        transformers.pipeline("text-generation", model=model, tokenizer=tokenizer)
        for model in (load(folder), stock(folder))
    )
    for inputs in (["One", "And a longer one"], [dict(role="user", content="Hi")]):
        assert ours(inputs, max_new_tokens=6, do_sample=False, batch_size=2) == theirs(
            inputs, max_new_tokens=6, do_sample=False, batch_size=2
        )
    assert "not supported" not in caplog.text


def test_lm_eval(checkpoint):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder = checkpoint("falcon_h1")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|end|>")
    ours, theirs = (
        huggingface.HFLM(model, tokenizer=tokenizer, batch_size=2) for model in (load(folder), stock(folder))
    )
    scored = [
        Instance("loglikelihood", {}, pair, 0) for pair in [("The cat", " sat"), ("A much longer start", " ends")]
    ]
    assert [score for score, _ in ours.loglikelihood(scored)] == pytest.approx(
        [score for score, _ in theirs.loglikelihood(scored)], abs=1e-3
    )
    asked = [
        Instance("generate_until", {}, (text, dict(until=["\n"], max_gen_toks=6)), 0)
        for text in ("Once", "Upon a time")
    ]
    assert ours.generate_until(asked) == theirs.generate_until(asked)


@pytest.mark.parametrize(
    ("family", "overrides", "op"),
    [
        *((f, {}, "routed" if f == "gpt_oss" else "experts") for f in FAMILIES if f != "falcon_h1"),
        ("granitemoe", dict(hidden_act="gelu"), "routed"),
    ],
)
def test_stock_models_run_on_our_experts(checkpoint, monkeypatch, family, overrides, op):
    kernels, calls = Kernels(exact=True), []
    run = getattr(kernels.ops, op)
    kernels.ops = SimpleNamespace(**{op: lambda *args: calls.append(1) or run(*args)})
    monkeypatch.setattr(plugin, "Kernels", lambda exact: kernels)
    moezoo.register_experts()
    folder = checkpoint(family, **overrides)
    model = load_stock(folder, experts_implementation="moezoo")
    with torch.no_grad():
        assert_close(model(prompt(2)).logits, stock(folder)(prompt(2)).logits)
    assert calls
    model(prompt(), labels=prompt()).loss.backward()
    assert all(p.grad.abs().max() > 0 for name, p in model.named_parameters() if name.endswith("experts.down_proj"))
    halved, seen = load_stock(folder, experts_implementation="moezoo", dtype=torch.bfloat16), []
    name = [name for name, _ in halved.named_modules() if name.endswith(".experts")][-1]
    halved.get_submodule(name).register_forward_hook(lambda _, inputs, out: seen.extend([*inputs, out]))
    with torch.no_grad():
        assert (halved(prompt(1, 8)).logits - model(prompt(1, 8)).logits).abs().median() < 0.1
        *inputs, out = (x.float() if x.is_floating_point() else x for x in seen)
        torch.testing.assert_close(out, stock(folder).get_submodule(name)(*inputs), rtol=2**-8, atol=1e-5)


def test_the_routing_record_and_its_plots(checkpoint):
    model, tokenizer = load(checkpoint("gpt_oss")), transformers.AutoTokenizer.from_pretrained(checkpoint("gpt_oss"))
    with moezoo.record_routing(model) as routing:
        ids = model.generate(**tokenizer("$a^$ <b>\n", return_tensors="pt"), max_new_tokens=4)[:, :-1]
    expected = stock(checkpoint("gpt_oss"))(ids, output_router_logits=True).router_logits
    model(ids)  # outside the block, so not recorded
    assert torch.equal(routing.tokens, ids[0])
    assert all(torch.equal(routing.ids[layer], logits.topk(3).indices) for layer, logits in enumerate(expected))
    assert routing.load()[1].tolist() == [(routing.ids[1] == expert).sum() for expert in range(8)]
    assert routing.plot_load().axes[0].images[0].get_array().sum() == pytest.approx(4 * 300)
    figure = routing.plot_tokens(1, tokenizer)
    assert figure.axes[0].images[0].get_array().sum() == pytest.approx(ids.numel()) and figure._repr_png_().startswith(
        b"\x89PNG"
    )
