"""Code that was written for transformers: its loading options, its backbone and its attention maps."""

import pytest
import torch
import transformers
from helpers import (
    EXACT_BACKENDS,
    FAMILIES,
    WITHOUT_COMPRESSION,
    assert_close,
    left_padded,
    load,
    load_stock,
    prompt,
    stock,
)

import moezoo

CHAT = [dict(role="user", content="Who are you?")]
CARDS = {  # the options that each publisher's model card passes
    "granitemoe": dict(device_map="auto"),
    "gpt_oss": dict(torch_dtype="auto", device_map="auto"),
    "falcon_h1": dict(torch_dtype=torch.bfloat16, device_map="auto"),
    "glm4_moe_lite": dict(torch_dtype=torch.bfloat16, device_map="auto"),
    "glm4_moe": dict(dtype="auto", device_map={"": "cpu"}, trust_remote_code=True, low_cpu_mem_usage=True),
    "glm_moe_dsa": dict(attn_implementation="flash_attention_2", use_safetensors=True, force_download=False),
}


@pytest.mark.filterwarnings("ignore:trust_remote_code")
@pytest.mark.parametrize("family", CARDS)
def test_a_model_cards_code_runs_with_only_the_import_changed(checkpoint, family):
    def reply(library, **options):
        tokenizer = library.AutoTokenizer.from_pretrained(checkpoint(family))
        model = library.AutoModelForCausalLM.from_pretrained(
            pretrained_model_name_or_path=checkpoint(family), **options
        )
        inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=True, return_tensors="pt")
        return tokenizer.batch_decode(model.eval().generate(**inputs.to(model.device), max_new_tokens=4))

    as_stock = dict(exact=True, latent_norm_eps=1e-6 if family in ("glm4_moe_lite", "glm_moe_dsa") else None)
    assert reply(moezoo, **CARDS[family], **as_stock) == reply(transformers, dtype=torch.float32)


def test_a_pipeline_by_name(checkpoint):
    folder, asked = str(checkpoint("gpt_oss")), dict(max_new_tokens=5, do_sample=False)
    ours = moezoo.pipeline("text-generation", model=folder, torch_dtype="auto", device_map="auto", exact=True)
    assert ours(CHAT, **asked) == transformers.pipeline("text-generation", folder, dtype=torch.float32)(CHAT, **asked)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("granitemoe", dict(num_experts_per_tok=5, logits_scaling=2.0)),
        ("gpt_oss", dict(sliding_window=5)),
        ("glm4_moe", dict(routed_scaling_factor=0.7)),
        ("granitemoe", dict(rope_parameters=dict(rope_type="linear", factor=3.0, rope_theta=500.0))),
    ],
)
def test_a_config_and_changes_to_it(checkpoint, family, fields):
    folder = checkpoint(family)
    config = transformers.AutoConfig.from_pretrained(folder, **fields)
    expected = load_stock(folder, config=config)(prompt()).logits
    assert (expected - stock(folder)(prompt()).logits).abs().max() > 0.01
    for options in (fields, dict(config=config)):
        assert_close(load(folder, **options)(prompt()).logits, expected)


@pytest.mark.parametrize(
    ("options", "format"),
    [
        (dict(quantization_config=transformers.BitsAndBytesConfig(load_in_8bit=True)), "int8"),
        (dict(quantization_config=dict(load_in_4bit=True)), "int4"),
        (dict(quantization_config=transformers.QuantoConfig("int4")), "int4"),
        (dict(load_in_8bit=True), "int8"),
        (dict(quantization_config=transformers.Mxfp4Config()), "mxfp4"),
        (dict(quantization_config=transformers.Mxfp4Config(dequantize=True), dtype="float32"), "float32"),
    ],
)
def test_a_quantization_config_becomes_ours(checkpoint, options, format):
    model = load(checkpoint("gpt_oss", mxfp4="float" in format or "fp4" in format), **options)
    assert model.model.layers[0].mlp.experts.up_proj.format == format


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(device_map={"model": "cpu", "lm_head": "disk"}), "gpu_experts"),
        (dict(max_memory={"cpu": "1GB"}), "gpu_experts"),
        (dict(use_safetensors=False), "never opens"),
        (dict(quantization_config=dict(quant_method="hqq")), 'quantize="int8"'),
        (dict(load_in_4bit=True, quantize="int8"), "not both"),
        (dict(tp_plan="auto"), "expert_parallel"),
        (dict(attention_dropout=0.1), "lora_dropout"),
        (dict(num_expert=3), "no option num_expert"),
        (dict(num_experts_per_tok=99), "with your options.*99 of 8"),
        (dict(config=3), "config must be"),
    ],
)
def test_an_option_that_cannot_be_honoured_names_ours(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        load(checkpoint("granitemoe"), **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_from_a_config_trains_and_saves(checkpoint, family, tmp_path):
    config = transformers.AutoConfig.from_pretrained(checkpoint(family))
    model = moezoo.AutoModelForCausalLM.from_config(config, exact=True)
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-3), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(prompt(), labels=prompt()).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[2] < losses[1] < losses[0] < 6
    model.save_pretrained(tmp_path)
    assert_close(moezoo.from_pretrained(tmp_path, exact=True)(prompt()).logits, model(prompt()).logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_backbone_takes_ids(checkpoint, family):
    ids, mask = left_padded()
    ours, theirs = (
        model.model(input_ids=ids, attention_mask=mask).last_hidden_state[mask == 1]
        for model in (load(checkpoint(family)), stock(checkpoint(family)))
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("family", WITHOUT_COMPRESSION)
def test_attention_maps_are_transformers(checkpoint, family, backend):
    ids, mask = left_padded()
    models = load(checkpoint(family), backend), load_stock(checkpoint(family), attn_implementation="eager")
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    ours, theirs = (model(ids, attention_mask=mask, position_ids=positions, output_attentions=True) for model in models)
    assert_close(ours.logits[mask == 1], theirs.logits[mask == 1])
    assert len(ours.attentions) == len(theirs.attentions) > 0
    for own, expected in zip(ours.attentions, theirs.attentions, strict=True):
        assert_close(own.transpose(1, 2)[mask == 1], expected.transpose(1, 2)[mask == 1], 1e-5)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe_lite"])
def test_generate_gives_each_steps_maps(checkpoint, family):
    asked = dict(
        attention_mask=torch.ones(2, 12), max_new_tokens=4, output_attentions=True, return_dict_in_generate=True
    )
    models = load(checkpoint(family)), load_stock(checkpoint(family), attn_implementation="eager")
    ours, theirs = (model.generate(prompt(2, 12), **asked).attentions for model in models)
    assert len(ours) == 4
    for step, expected in zip(ours, theirs, strict=True):
        for own, other in zip(step, expected, strict=True):  # transformers drops the keys that a window has passed
            assert_close(own[..., -other.shape[-1] :], other, 1e-5)
            assert not own[..., : -other.shape[-1]].any()
