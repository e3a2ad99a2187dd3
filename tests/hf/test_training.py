"""transformers' Trainer and TRL's SFTTrainer on our models."""

import datasets
import peft
import pytest
import torch
import transformers
import trl
from adapters import adapt, gradients, targets
from helpers import EXACT_BACKENDS, FAMILIES, assert_close, left_padded, load, load_stock, prompt, stock

QUIET = dict(use_cpu=True, report_to=[], disable_tqdm=True, logging_steps=1, per_device_train_batch_size=2, bf16=False)
ROWS = [dict(input_ids=ids, labels=ids) for ids in prompt(8, 12)]


def trained(model, folder, resume=None):
    settings = transformers.TrainingArguments(folder, max_steps=4, save_steps=2, learning_rate=1e-2, **QUIET)
    transformers.Trainer(model, settings, train_dataset=ROWS).train(resume_from_checkpoint=resume)
    return model.eval()(prompt()).logits


@pytest.mark.parametrize(
    ("family", "way"),
    [
        *(
            pytest.param(family, "whole", marks=[] if family == "falcon_h1" else pytest.mark.extended)
            for family in FAMILIES
        ),
        ("granitemoe", "lora"),
        ("glm4_moe_lite", "lora"),
    ],
)
@pytest.mark.extended
def test_a_resumed_run_equals_an_unbroken_one(checkpoint, family, way, tmp_path):
    def model():
        if way == "whole":
            return load(checkpoint(family), "torch")
        base = load(checkpoint(family), quantize="int8")
        return adapt(base, targets(base))

    expected = trained(model(), tmp_path / "first")
    assert (expected - model()(prompt()).logits).abs().max() > 0.5
    assert_close(trained(model(), tmp_path / "second", tmp_path / "first/checkpoint-2"), expected)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "glm4_moe"])
def test_every_weight_trains_on_the_native_backend(checkpoint, family):
    ours, theirs = (
        gradients(load(checkpoint(family), backend).requires_grad_().train()) for backend in ("native", "torch")
    )
    assert ours.keys() == theirs.keys() and any("experts" in name for name in ours)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_frozen_model_names_the_cure(checkpoint):
    loss = load(checkpoint("granitemoe"))(prompt(), labels=prompt()).loss
    with pytest.raises(RuntimeError, match="peft.get_peft_model"):
        (loss / 2).backward()
    assert f"{loss:.1f}" == f"{stock(checkpoint('granitemoe'))(prompt(), labels=prompt()).loss:.1f}"


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
def test_the_auxiliary_loss_is_transformers(checkpoint, family, backend):
    fields = dict(output_router_logits=True, output_hidden_states=True, router_aux_loss_coef=0.3)
    ours, theirs = load(checkpoint(family), backend, **fields), load_stock(checkpoint(family), **fields)
    ids, mask = (x.flip(1) for x in left_padded())
    found, expected = (model(ids, attention_mask=mask, labels=ids.where(mask == 1, -100)) for model in (ours, theirs))
    assert_close((found.loss, found.aux_loss), (expected.loss, expected.aux_loss))
    assert len(found.hidden_states) == len(expected.hidden_states)
    assert torch.equal(
        *(model.generate(ids[1:2], attention_mask=mask[1:2], max_new_tokens=4) for model in (ours, theirs))
    )


def supervised(model, folder, output, **settings):
    texts = [f"{'The cat sat. ' * (1 + n % 3)}{n}" for n in range(12)]
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(output, max_steps=3, learning_rate=1e-2, max_length=64, save_strategy="no", **QUIET | settings),
        train_dataset=datasets.Dataset.from_dict(dict(text=texts)),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|end|>"),
        peft_config=None if isinstance(model, peft.PeftModel) else peft.LoraConfig(target_modules="all-linear"),
    )
    trainer.train()
    return [step["loss"] for step in trainer.state.log_history if "loss" in step]


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "falcon_h1"])
@pytest.mark.extended
def test_sft_gives_the_losses_that_it_gives_in_transformers(checkpoint, family, tmp_path):
    folder = checkpoint(family)
    fields = {} if family == "falcon_h1" else dict(output_router_logits=True, router_aux_loss_coef=0.3)
    ours, theirs = (
        supervised(adapt(model, ["q_proj", "v_proj"]), folder, tmp_path, gradient_checkpointing=True)
        for model in (load(folder, **fields), load_stock(folder, **fields))
    )
    assert ours == pytest.approx(theirs, abs=2e-3) and len(ours) == 3


@pytest.mark.parametrize("family", ["granitemoe", "glm5_next"])
def test_sft_with_packing_on_a_quantised_model(checkpoint, family, tmp_path):
    model, starts = load(checkpoint(family), quantize="int8", exact=False), []
    model.model.register_forward_pre_hook(lambda _, args: starts.append(len(args[1].sequences.spans)))
    losses = supervised(model, checkpoint(family), tmp_path, packing=True, gradient_checkpointing=True)
    assert losses[-1] < losses[0] and max(starts) > 2  # each document is a sequence of its own
