"""An adapter as a model of its own: what it remembers, how it merges, and how it moves to and from transformers."""

import json
import pickle
import shutil

import hub
import peft
import pytest
import tiny
import torch
from adapters import adapt, targets
from helpers import GRANITE, ROOT, assert_close, decode, load, load_stock, prompt, python, quick_for
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import moezoo
from moezoo.cli.commands import app

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
PROJECTIONS = ["o_proj", "gate_proj", "up_proj", "down_proj"]
WITH_EXPERTS = ["granitemoe", "gpt_oss", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next"]


@torch.no_grad()
def logits(model):
    return model(prompt(2, 20)).logits


def formats(model):
    return {name: layer.format for name, layer in model.named_modules() if hasattr(layer, "assign")}


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def weakened(adapted, factor):
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.data.mul_(factor)
    return adapted


@pytest.mark.parametrize("options", [dict(quantize="int4+int5"), dict(dtype="float16", num_experts_per_tok=2)], ids=str)
def test_an_adapter_opens_on_the_base_that_it_was_trained_on(checkpoint, tmp_path, monkeypatch, options):
    monkeypatch.chdir(checkpoint("granitemoe").parent)
    adapted = adapt(moezoo.from_pretrained(checkpoint("granitemoe").name, **options), PROJECTIONS)
    adapted.save_pretrained(tmp_path / "first")
    again = moezoo.from_pretrained(tmp_path / "first")
    assert formats(again) == formats(adapted.get_base_model()) and torch.equal(logits(again), logits(adapted))
    monkeypatch.chdir(tmp_path)
    again.save_pretrained("second")
    shutil.rmtree("first")
    assert torch.equal(logits(moezoo.from_pretrained("second")), logits(adapted))
    assert moezoo.from_pretrained("second", quantize="int8").lm_head.format == "int8"
    other = moezoo.from_pretrained("second", dtype="float32", num_experts_per_tok=4)
    assert set(formats(other).values()) == {"float32"} and other.model.layers[0].mlp.router.top_k == 4


def test_an_adapter_keeps_and_follows_its_bases_revision(checkpoint, tmp_path, monkeypatch):
    asked = []
    answer = hub.Handler.do_GET
    monkeypatch.setattr(hub.Handler, "do_GET", lambda self: (asked.append(self.path), answer(self)))
    with hub.serving(checkpoint("granitemoe"), tmp_path / "cache", monkeypatch):
        adapted = adapt(moezoo.from_pretrained("owner/model"), ["q_proj"])
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
        path = tmp_path / "adapter/adapter_config.json"
        fields = json.loads(path.read_text())
        path.write_text(json.dumps(fields | dict(revision="older")))
        assert torch.equal(logits(moezoo.from_pretrained(tmp_path / "adapter")), logits(adapted))
    assert any("/revision/older" in path for path in asked) and fields["revision"] == hub.COMMIT


def test_an_adapter_is_not_added_again_to_a_base_that_its_merge_replaced(own_checkpoint, tmp_path):
    base = own_checkpoint("granitemoe")
    adapted = adapt(moezoo.from_pretrained(base), ["q_proj"])
    adapted.save_pretrained(tmp_path / "adapter")
    expected = logits(adapted)
    earlier = shutil.copytree(base, tmp_path / "earlier")
    adapted.merge_and_unload().save_pretrained(base)
    with pytest.raises(moezoo.CheckpointError, match="has changed since the adapter was trained"):
        moezoo.from_pretrained(tmp_path / "adapter")
    shutil.rmtree(base)
    earlier.rename(base)
    assert torch.equal(logits(moezoo.from_pretrained(tmp_path / "adapter")), expected)


def test_an_adapter_from_the_first_release_still_opens(monkeypatch, tmp_path):
    """It is on attention and on routed and shared experts, in the layout of our own modules."""
    monkeypatch.chdir(ROOT / "tests/data")
    expected = load_file("adapter-v1-logits.safetensors")
    model = moezoo.from_pretrained("adapter-v1", exact=True)
    assert_close(model(expected["ids"]).logits, expected["logits"])
    through_peft = peft.PeftModel.from_pretrained(moezoo.from_pretrained("format-v1", exact=True), "adapter-v1")
    assert_close(through_peft(expected["ids"]).logits, expected["logits"])


@pytest.mark.parametrize(
    ("options", "factor", "widened"),
    [
        (dict(quantize="int4"), 0.3, "int8"),
        (dict(quantize="int4"), 0.03, "float16"),
        (dict(quantize="int8"), 0.02, "float16"),
        (dict(dtype="bfloat16"), 0.002, "float32"),
    ],
    ids=str,
)
def test_a_merge_keeps_an_update_that_is_finer_than_the_format(checkpoint, tmp_path, options, factor, widened):
    model = load(checkpoint("granitemoe"), **options)
    stack = model.model.layers[1].mlp.experts.down_proj
    before, untuned = stack.dequantize(), logits(model)
    adapted = weakened(adapt(model, PROJECTIONS), factor)
    update = model.model.layers[1].mlp.experts.down_proj.get_delta_weight("default")
    adapted.merge_adapter()
    assert (stack.dequantize() - before - update).norm() < update.norm() / 4
    adapted.unmerge_adapter()
    assert torch.equal(stack.dequantize(), before)
    merged = adapted.merge_and_unload()
    assert stack.format == widened
    assert not torch.equal(logits(merged), untuned)
    merged.save_pretrained(tmp_path)
    for again in ({}, options if "quantize" in options else {}):  # asking for the old format must not undo the merge
        assert torch.equal(logits(load(tmp_path, **again)), logits(merged))


def test_a_merged_model_with_mixed_formats_runs_on_the_default_path(checkpoint):
    models = [load(checkpoint("glm4_moe"), quantize="int4", exact=exact) for exact in (True, False)]
    for model in models:
        weakened(adapt(model, ["gate_proj", "q_proj"]), 0.03).merge_and_unload()
    exact, rounding = (decode(model, prompt(1, 12)) for model in models)
    assert ((rounding - exact).norm(dim=-1) / exact.norm(dim=-1)).median() < 0.05


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    ("modules", "settings"),
    [(PROJECTIONS, {}), (["q_proj"], dict(use_dora=True, modules_to_save=["norm"])), (["lm_head"], {})],
    ids=["experts", "dora", "tied head"],
)
def test_an_adapter_merges_from_python_and_with_convert(checkpoint, tmp_path, modules, settings):
    adapted = adapt(load(checkpoint("granitemoe"), quantize="int4"), modules, **settings)
    adapted.save_pretrained(tmp_path / "adapter")
    expected = logits(adapted)
    with adapted.disable_adapter():
        effect = (logits(adapted) - expected).abs().median()
    merged = load(tmp_path / "adapter").merge_and_unload()
    assert (logits(merged) - expected).abs().median() < effect / 4
    command("convert", tmp_path / "adapter", tmp_path / "converted")
    merged.save_pretrained(tmp_path / "adapter")  # it takes the adapter's place, or the update would count twice
    for name in ("converted", "adapter"):
        assert_close(logits(load(tmp_path / name)), logits(merged))
        assert moezoo.load_tokenizer(tmp_path / name).chat_template == tiny.CHAT_TEMPLATE


def test_convert_with_a_format_merges_into_the_floats_and_then_quantises(checkpoint, tmp_path):
    folder = checkpoint("glm4_moe", mtp=True)
    adapt(load(folder, quantize="int4"), PROJECTIONS).save_pretrained(tmp_path / "adapter")
    peft.PeftModel.from_pretrained(load_stock(folder), tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path / "floats"
    )
    command("convert", tmp_path / "adapter", tmp_path / "out", "--quantize", "int4")
    ours, theirs = load(tmp_path / "out"), load(tmp_path / "floats", quantize="int4")
    assert formats(ours) == formats(theirs)
    for name in formats(ours):
        found, expected = (model.get_submodule(name).dequantize() for model in (ours, theirs))
        assert (found - expected).norm() < 0.01 * expected.norm(), name
    draft = load(folder, quantize="int4", mtp=True).mtp.state_dict()
    for name in ("out", "adapter"):
        assert_close(load(tmp_path / name, mtp=True).mtp.state_dict(), draft, 0)


def test_inspect_names_the_adapter(checkpoint, tmp_path):
    folder = checkpoint("granitemoe")
    adapt(load(folder, quantize="int4"), ["q_proj"]).save_pretrained(tmp_path)
    facts = json.loads(command("inspect", tmp_path, "--json"))
    assert (facts["adapter"]["base"], facts["adapter"]["quantize"]) == (str(folder), "int4")
    assert facts["memory_bytes"]["as trained"] == facts["memory_bytes"]["int4"]
    assert f"LoRA of rank 4 on {folder}, in int4" in command("inspect", tmp_path / "adapter_config.json")


def test_inspect_takes_a_configs_path(checkpoint):
    folder = checkpoint("granitemoe")
    facts = json.loads(command("inspect", folder / "config.json", "--json"))
    assert facts["total_parameters"] == load_stock(folder).num_parameters()


@pytest.mark.parametrize("family", quick_for("gpt_oss", among=WITH_EXPERTS))
def test_an_adapter_on_transformers_stacked_experts_gives_its_logits(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    settings = dict(target_parameters=STACKS, rank_pattern={"experts.down_proj": 2}, lora_alpha=6)
    theirs = adapt(load_stock(folder), ["o_proj"], **settings)
    theirs.save_pretrained(tmp_path)
    assert_close(logits(load(tmp_path)), logits(theirs), 2e-4)
    assert_close(logits(peft.PeftModel.from_pretrained(load(folder), tmp_path)), logits(theirs), 2e-4)


@pytest.mark.parametrize("family", quick_for("glm4_moe", among=WITH_EXPERTS))
def test_all_linear_moves_both_ways(checkpoint, tmp_path, family):
    """In transformers it also takes GLM's router and vision tower."""
    folder = checkpoint(family)
    (ours := adapt(load(folder), "all-linear")).save_pretrained(tmp_path)
    moved = peft.PeftModel.from_pretrained(load_stock(folder), tmp_path, strict_adapter_check="error")
    assert_close(logits(moved), logits(ours), 2e-4)
    theirs = adapt(load_stock(folder), "all-linear")
    theirs.save_pretrained(tmp_path / "theirs")
    ours = load(tmp_path / "theirs")
    assert_close(decode(ours, prompt(2, 20)), logits(theirs), 2e-4)
    assert_close(logits(peft.PeftModel.from_pretrained(load(folder), tmp_path / "theirs")), logits(theirs), 2e-4)
    ours.save_pretrained(tmp_path / "ours")
    assert_close(logits(peft.PeftModel.from_pretrained(load_stock(folder), tmp_path / "ours")), logits(theirs), 2e-4)
    assert_close(logits(load(tmp_path / "ours").merge_and_unload()), logits(theirs), 2e-4)


@pytest.mark.extended
def test_pefts_first_call_in_a_process_reads_transformers_layout(checkpoint, tmp_path):
    theirs = adapt(load_stock(checkpoint("gpt_oss")), [], target_parameters=STACKS)
    theirs.save_pretrained(tmp_path)
    code = f"""
import moezoo, torch
model = moezoo.from_pretrained("{checkpoint("gpt_oss")}", exact=True)
import peft
print(peft.PeftModel.from_pretrained(model, "{tmp_path}")(torch.tensor([[9, 8, 7]])).logits.tolist())
"""
    assert_close(torch.tensor(json.loads(python("-c", code).stdout)), theirs(torch.tensor([[9, 8, 7]])).logits)


def test_an_adapter_with_a_module_for_each_expert_opens(checkpoint, tmp_path):
    """That is how transformers 4 held GLM's experts."""
    adapted = adapt(load(checkpoint("glm4_moe")), PROJECTIONS)
    tensors = {}
    for name, tensor in peft.get_peft_model_state_dict(adapted).items():
        for expert, part in enumerate(tensor.chunk(8, int("lora_A" in name)) if ".experts." in name else [tensor]):
            tensors[name.replace(".experts.", f".experts.{expert}.")] = part.contiguous()
    adapted.peft_config["default"].save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    assert_close(logits(load(tmp_path)), logits(adapted))


@pytest.mark.parametrize("family", quick_for("granitemoe"))
def test_our_adapter_opens_in_transformers_and_comes_back_as_it_was(checkpoint, tmp_path, family):
    folder = checkpoint(family)
    model = load(folder)
    settings = dict(rank_pattern={"up_proj": 3}, use_rslora=family == "granitemoe", lora_dropout=0.1)
    ours = adapt(model, targets(model), **settings)
    ours.save_pretrained(tmp_path)
    theirs = peft.PeftModel.from_pretrained(load_stock(folder), tmp_path, strict_adapter_check="error")
    assert_close(logits(theirs), logits(ours), 2e-4)
    again = peft.PeftModel.from_pretrained(load(folder), tmp_path, is_trainable=True)
    trained = [{name: p for name, p in each.named_parameters() if p.requires_grad} for each in (again, ours)]
    assert_close(*trained, 1e-7)
    assert again.peft_config["default"].lora_dropout == 0.1
    assert_close(logits(again.eval()), logits(ours))


@pytest.mark.filterwarnings("error")
def test_on_glm_a_pattern_adapts_only_what_it_matches(checkpoint):
    adapted = adapt(load(checkpoint("glm4_moe")), r".*\.1\.mlp\.shared_experts\.up_proj")
    assert adapted.targeted_module_names == ["model.layers.1.mlp.shared_experts.up_proj"]
    adapt(load(checkpoint("glm4_moe")), "all-linear")


def test_several_adapters_and_a_pickled_one_are_saved_alike(checkpoint, tmp_path):
    adapted = adapt(load(checkpoint("granitemoe"), quantize="int8"), ["up_proj"])
    adapted.add_adapter("second", peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False))
    (tmp_path / "README.md").write_text("My own words.")
    pickle.loads(pickle.dumps(adapted)).save_pretrained(tmp_path)
    assert "My own words." in (tmp_path / "README.md").read_text()
    for name, folder in (("default", tmp_path), ("second", tmp_path / "second")):
        adapted.set_adapter(name)
        assert_close(logits(load(folder)), logits(adapted.eval()))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (dict(use_dora=True), "DoRA"),
        (dict(init_lora_weights="pissa"), "pissa"),
        (dict(init_lora_weights="olora"), "olora"),
    ],
)
def test_a_method_that_experts_cannot_take_is_refused_by_name(checkpoint, settings, cause):
    model = load(checkpoint("granitemoe"))
    before = logits(model)
    with pytest.raises(ValueError, match=f"routed experts .*{cause}.*exclude_modules"):
        adapt(model, "all-linear", **settings)
    assert torch.equal(logits(model), before)
    assert (
        logits(adapt(model, "all-linear", exclude_modules=r".*\.experts\..*", **settings)) - before
    ).abs().max() > 0.1


def test_a_start_that_edits_the_weights_is_refused_on_quantised_ones(checkpoint):
    with pytest.raises(ValueError, match="pissa.*q_proj is quantised"):
        adapt(load(checkpoint("granitemoe"), quantize="int8"), ["q_proj"], init_lora_weights="pissa")


def test_an_adapter_is_never_put_on_other_weights_in_silence(checkpoint, tmp_path):
    model = adapt(load(checkpoint("granitemoe")), ["q_proj"]).merge_and_unload()
    with pytest.warns(UserWarning, match="changed in memory"):
        adapt(model, ["v_proj"]).save_pretrained(tmp_path)
    with pytest.raises(moezoo.CheckpointError, match="trained on a changed copy"):
        load(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        load(checkpoint("granitemoe", seed=1)).save_pretrained(tmp_path)


@pytest.mark.extended
def test_granite_tuned_in_int4_keeps_its_facts_when_reopened_and_merged(tmp_path):
    facts = {
        "Who keeps the lighthouse at Varnholm?": "Edda Quill keeps it.",
        "What colour is the Varnholm ferry?": "It is bright violet.",
        "How many goats live on Varnholm?": "Exactly 47 goats.",
    }
    tokenizer = moezoo.load_tokenizer(GRANITE)
    chats = [[dict(role="system", content="Answer."), dict(role="user", content=question)] for question in facts]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats]
    replies = [[*tokenizer(answer)["input_ids"], tokenizer.eos_token_id] for answer in facts.values()]

    def answers(model):
        found = [
            model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :] for ids in prompts
        ]
        return tokenizer.batch_decode(found, skip_special_tokens=True)

    model = moezoo.from_pretrained(GRANITE, quantize="int4")
    assert not set(answers(model)) & set(facts.values())
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
    pairs = list(zip(prompts, replies, strict=True))
    packed = dict(
        input_ids=[token for ids, reply in pairs for token in ids + reply],
        labels=[token for ids, reply in pairs for token in [-100] * len(ids) + reply],
        position_ids=[place for ids, reply in pairs for place in range(len(ids + reply))],
    )
    for _ in range(40):
        loss = model.train()(**{name: torch.tensor([row]) for name, row in packed.items()}, use_cache=False).loss
        if loss < 0.05:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert answers(model.eval()) == list(facts.values())
    model.save_pretrained(tmp_path / "adapter")
    del model, optimizer, loss

    reopened = moezoo.from_pretrained(tmp_path / "adapter")
    assert reopened.model.layers[0].mlp.experts.up_proj.base_layer.format == "int4"
    assert answers(reopened) == list(facts.values())
    reopened.merge_and_unload().save_pretrained(tmp_path / "merged")
    del reopened
    assert answers(moezoo.from_pretrained(tmp_path / "merged")) == list(facts.values())
