"""Experts beside a device. device_cases.py has the tests that need a real second device."""

import json

import pytest
import torch
from helpers import ROOT, assert_close, in_pieces, load, prompt, python

import moezoo


@pytest.mark.parametrize(
    "device",
    [
        "standin",
        pytest.param("accelerator", marks=pytest.mark.skipif(not torch.accelerator.is_available(), reason="no GPU")),
    ],
)
@pytest.mark.parametrize(
    "marked", ["not extended", pytest.param("extended", marks=pytest.mark.extended)], ids=["quick", "slow"]
)
def test_on_a_second_device(device, marked):
    """In another process, since a device cannot be unregistered."""
    arguments = ["-q", "--extended", "-m", marked, "tests/support/device_cases.py"]
    result = python("-m", "pytest", *arguments, cwd=ROOT, env=dict(MOEZOO_TEST_DEVICE=device))
    assert result.returncode == 0, result.stdout[-6000:]


@pytest.mark.parametrize("gpu_experts", [3, {1: [6, 2], 2: [7]}], ids=str)
def test_the_cpu_as_the_device(every_format, gpu_experts):
    for folder, options in every_format:
        placed = load(folder, gpu_experts=gpu_experts, **options)
        assert_close(in_pieces(placed, prompt(2, 20), [19, 1]), load(folder, **options)(prompt(2, 20)).logits)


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(gpu_experts=2, gpu_prefill_threshold=0), "gpu_prefill_threshold"),
        (dict(gpu_experts=2, gpu_prefill_threshold="9"), "gpu_prefill_threshold"),
        (dict(dynamic_experts=True), "dynamic_experts.*gpu_experts"),
    ],
)
def test_bad_streaming_options_are_refused(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        load(checkpoint("glm4_moe"), **options)


@pytest.mark.parametrize("setting", ["0.00001", "lots", "-1"])
def test_a_budget_that_holds_no_two_experts_is_refused(checkpoint, monkeypatch, setting):
    monkeypatch.setenv("MOEZOO_STREAM_MEMORY", setting)
    with pytest.raises(ValueError, match="MOEZOO_STREAM_MEMORY"):
        load(checkpoint("glm4_moe"), gpu_experts=0, gpu_prefill_threshold=8)
