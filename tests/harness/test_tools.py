"""`verify`, the figures, the reply parser, and other people's tools."""

import json

import pytest
import torch
import transformers
from helpers import assert_close, load, load_stock, prompt, stock

import moezoo

QUALITY = {"mean_kl", "top_token_agreement", "perplexity", "reference_perplexity"}


def test_a_report_on_a_folder(checkpoint):
    report = moezoo.verify(model_or_folder=checkpoint("granitemoe"), quantize="int8", backend="native", tokens=12)
    assert report.ok
    assert report.first_divergence is None
    assert report.near_ties == 0
    kinds = {"exact", "choice", "rounding", "cached", "split", "padded", "weights"}
    assert kinds <= {check.kind for check in report.checks}
    assert all(check.ok and check.error <= check.tolerance for check in report.checks)
    assert 0 < report.quality.mean_kl < 0.1
    assert 0 < report.quantization_loss.mean_kl < 0.1
    facts = json.loads(json.dumps(report.to_dict()))
    assert {"ok", "first_divergence", "near_ties", "model", "reference", "notes"} <= set(facts)
    assert {"part", "kind", "error", "tolerance", "near_ties", "ok"} <= set(facts["checks"][0])
    assert set(facts["quality"]) >= QUALITY
    assert set(facts["quantization_loss"]) >= QUALITY
    assert facts["tokens"] == 12
    assert report.plot().axes[0].lines
    assert "self_attn" in str(report)


def test_a_report_on_a_model_with_a_fault(checkpoint):
    folder = checkpoint("granitemoe")
    model = load(folder)
    model.model.layers[1].mlp.experts.down_proj.weight.mul_(1.1)
    ids = prompt(1, 9)
    report = moezoo.verify(model, folder, input_ids=ids)
    assert not report.ok
    assert report.first_divergence == "model.layers.1.mlp.experts"
    assert report.first_divergence in {check.part for check in report.checks if not check.ok}
    assert report.quantization_loss is None
    assert report.quality.reference_perplexity == pytest.approx(stock(folder)(ids, labels=ids).loss.exp().item(), 1e-3)


def test_a_report_on_a_text(checkpoint):
    folder = checkpoint("granitemoe")
    report = moezoo.verify(str(folder), reference=str(folder), text="Seven up", backend="torch")
    assert report.ok
    assert report.to_dict()["tokens"] == 8
    assert report.quality.top_token_agreement == 1
    assert report.quality.perplexity == pytest.approx(report.quality.reference_perplexity, 1e-3)


def test_the_figures_of_routing(checkpoint):
    model = load(checkpoint("granitemoe"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("granitemoe"))
    with moezoo.record_routing(model=model) as routing:
        model(**tokenizer("Oslo", return_tensors="pt"))
    assert routing.plot_load().axes[0].has_data()
    for figure in (routing.plot_tokens(1, tokenizer), routing.plot_tokens(layer=1, tokenizer=tokenizer)):
        assert [label.get_text() for label in figure.axes[0].get_xticklabels()] == list("Oslo")


@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_register_experts(checkpoint, family):
    moezoo.register_experts()
    model = load_stock(checkpoint(family), experts_implementation="moezoo")
    assert_close(model(prompt(1, 9)).logits, stock(checkpoint(family))(prompt(1, 9)).logits)


def test_pipeline(checkpoint):
    folder = checkpoint("glm4_moe")
    texts = []
    for model in (load(folder), load_stock(folder)):
        generator = transformers.pipeline("text-generation", model=model, tokenizer=str(folder), device="cpu")
        texts.append(generator("Water boils at", max_new_tokens=4, do_sample=False))
    assert texts[0] == texts[1]


def test_lm_eval(checkpoint):
    huggingface = pytest.importorskip("lm_eval.models.huggingface")
    from lm_eval.api.instance import Instance

    folder = checkpoint("glm4_moe")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|end|>")
    harness = huggingface.HFLM(load(folder), tokenizer=tokenizer)
    [(score, _)] = harness.loglikelihood([Instance("loglikelihood", {}, ("The cat", " sat"), 0)])
    ids = tokenizer("The cat sat", return_tensors="pt").input_ids
    loss = stock(folder)(ids, labels=ids.masked_fill(torch.arange(11) < 7, -100)).loss
    assert score == pytest.approx(-4 * loss.item(), abs=1e-3)


def dial(number: str, times: int):
    """Calls someone.

    Args:
        number: Whom to call.
        times: How often.
    """


SCHEMA = dict(name="dial", parameters=dict(properties=dict(number=dict(type="string"), times=dict(type="integer"))))
GLM = (
    "Hm.</think>Calling.<tool_call>dial<arg_key>number</arg_key><arg_value>112</arg_value>"
    "<arg_key>times</arg_key><arg_value>2</arg_value></tool_call>"
)
HARMONY = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Calling.<|end|>"
    '<|start|>assistant<|channel|>commentary to=functions.dial<|message|>{"number": "112", "times": 2}<|call|>'
)


@pytest.mark.parametrize("tool", [dial, SCHEMA, dict(type="function", function=SCHEMA)], ids=["def", "bare", "wrapped"])
@pytest.mark.parametrize(("opening", "text"), [("<|assistant|><think>", GLM), ("", HARMONY)], ids=["glm", "harmony"])
def test_a_reply_whole_and_in_pieces(opening, text, tool):
    reply = moezoo.parse_reply(text=text, prompt=opening, tools=[tool])
    assert reply.reasoning == "Hm."
    assert reply.content == "Calling."
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("dial", dict(number="112", times=2))]
    parser = moezoo.ReplyParser(prompt=opening, tools=[tool])
    pieces = [piece for character in text for piece in parser.feed(character)]
    pieces += parser.finish()
    assert parser.reply == reply
    assert "".join(value for kind, value in pieces if kind == "reasoning") == reply.reasoning
    assert "".join(value for kind, value in pieces if kind == "content") == reply.content
    assert [value for kind, value in pieces if kind == "tool_call"] == reply.tool_calls


def test_odd_replies_warn():
    with pytest.warns(UserWarning):
        assert moezoo.parse_reply("<tool_call>dial<arg_key>num").content == "<tool_call>dial<arg_key>num"
    with pytest.warns(UserWarning):
        assert moezoo.parse_reply("<|channel|>musing<|message|>Hm.<|end|>").reasoning == "Hm."
