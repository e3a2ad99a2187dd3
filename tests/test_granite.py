"""The one model whose trained weights are small enough to test with. It downloads 2.7 GB."""

import pytest
import torch
import transformers
from helpers import GRANITE, assert_close

import moezoo

pytestmark = pytest.mark.extended


def test_64_greedy_tokens_equal_transformers():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    messages = [dict(role="user", content="Describe how a lighthouse works.")]
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    options = dict(
        max_new_tokens=64, min_new_tokens=64, do_sample=False, return_dict_in_generate=True, output_logits=True
    )
    expected = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).generate(
        **inputs, **options
    )
    ours = moezoo.from_pretrained(GRANITE, exact=True).generate(**inputs, **options)
    assert torch.equal(ours.sequences, expected.sequences) and len(ours.logits) == 64
    assert_close(ours.logits, expected.logits, 1e-3)  # these logits reach 40


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_verify_passes(quantize):
    report = moezoo.verify(GRANITE, quantize=quantize)
    print(report)
    assert report.ok
