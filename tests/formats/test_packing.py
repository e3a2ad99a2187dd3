"""The kernels that quantise and pack give the bytes of the PyTorch forms. kernel_cases.py has the emulators' share."""

from dataclasses import replace

import kernel_cases as cases
import numpy as np
import pytest
import tiny
import torch
from helpers import load
from kernel_cases import spoiled

import moezoo
from moezoo.formats import FLOAT_FORMATS, FORMATS, Codes, native
from moezoo.formats.int8 import Int8
from moezoo.formats.quantize import QUANTIZERS, NotFinite, quantize, quantize_packed
from moezoo.formats.weights import split_pairs
from moezoo.kernels import _native


def use(monkeypatch, isa, threads=2):
    """No instruction set stands for no extension."""
    monkeypatch.setattr(native, "packing_ops", lambda: isa and _native.Ops(isa, True, lambda: threads))


def assert_same(ours, expected):
    assert (ours.shape, ours.layout) == (expected.shape, expected.layout)
    torch.testing.assert_close(ours.parts, expected.parts, rtol=0, atol=0)


def in_torch(monkeypatch, values, format):
    use(monkeypatch, None)
    return quantize(values, format).pack()


@pytest.mark.parametrize("dtype", FLOAT_FORMATS.values(), ids=str)
@pytest.mark.parametrize("format", QUANTIZERS)
def test_every_isa_and_thread_count_quantises_as_pytorch_does(monkeypatch, format, dtype):
    values = cases.hard_values(np.random.default_rng(0), 1001, 1030, dtype)
    expected = in_torch(monkeypatch, values, format)
    for isa in _native.usable_isas():
        for threads in (1, 3):
            use(monkeypatch, isa, threads)
            assert_same(quantize_packed(values, format), expected)


@pytest.mark.parametrize("format", QUANTIZERS)
def test_views_and_other_types_quantise_alike(monkeypatch, format):
    values = torch.randn(70, 90, requires_grad=True)
    for view in (values.T, values[::2, 5:40], values[:1].expand(3, -1), values.double()):
        expected = in_torch(monkeypatch, view, format)
        monkeypatch.undo()
        assert_same(quantize_packed(view, format), expected)


@pytest.mark.parametrize("isa", [None, *_native.usable_isas()])
@pytest.mark.parametrize("format", QUANTIZERS)
def test_a_value_that_is_not_finite_is_refused_wherever_it_lies(monkeypatch, isa, format):
    use(monkeypatch, isa)
    for dtype in FLOAT_FORMATS.values():
        for bad in (torch.nan, -torch.nan, torch.inf, -torch.inf):
            for place in [(0, 0), (17, 31), (34, 40)]:
                values = torch.randn(35, 41).to(dtype)
                values[place] = bad
                with pytest.raises(NotFinite):
                    quantize_packed(values, format)
    with pytest.raises(NotFinite):  # the range overflows
        quantize_packed(torch.tensor([[3e38, -3e38]]), "int4")


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.5.up_proj.weight", "model.embed_tokens.weight"])
def test_the_refusal_names_the_tensor(own_checkpoint, name):
    folder = own_checkpoint("glm4_moe")
    tensors = tiny.read(folder)
    tensors[name][-1, -1] = torch.nan
    with pytest.raises(moezoo.CheckpointError, match=f"{name} cannot be quantised: .* not a number"):
        load(tiny.store(folder, tensors), quantize="int4")


@pytest.mark.parametrize("format", [None, *QUANTIZERS])
@pytest.mark.parametrize(
    ("family", "fields"), [("granitemoe", {}), ("gpt_oss", dict(mxfp4=True)), ("gpt_oss", dict(mxfp4=False))]
)
def test_a_model_is_the_same_without_the_kernels(checkpoint, monkeypatch, family, fields, format):
    ours = load(checkpoint(family, **fields), quantize=format).state_dict()
    use(monkeypatch, None)
    torch.testing.assert_close(ours, load(checkpoint(family, **fields), quantize=format).state_dict(), rtol=0, atol=0)


def test_paired_codes_are_the_same_matrix():
    paired = Codes("mxfp4", torch.randint(256, (40, 48)).byte(), torch.randint(120, 130, (40, 3)).byte(), paired=True)
    plain = replace(paired, codes=split_pairs(paired.codes), paired=False)
    assert torch.equal(paired.values(), plain.values())
    for change in (lambda m: m, lambda m: m.take_rows(torch.arange(1, 40, 2)), lambda m: m.take_columns(slice(32, 96))):
        assert_same(change(paired).pack(), change(plain).pack())


def test_a_new_quantiser_needs_no_kernel(monkeypatch):
    class Halved(Int8):
        name = "halved"

        def quantize_groups(self, groups):
            return super().quantize_groups(groups / 2)

    for table in (FORMATS, QUANTIZERS):
        monkeypatch.setitem(table, "halved", Halved())
    values = torch.randn(40, 70)
    assert torch.equal(quantize_packed(values, "halved").dequantize(), quantize(values / 2, "int8").values())


@pytest.mark.parametrize("op", ["quantize", "pack"])
def test_no_argument_can_crash_the_process(op):
    data, scales, zeros = (
        np.zeros((2, 8, 64), np.uint8),
        np.zeros((2, 2, 16), np.uint16),
        np.zeros((2, 2, 16), np.uint8),
    )
    good = {
        "quantize": [np.ones((32, 64), np.float32), "float32", "int4", data, scales, zeros],
        "pack": [np.ones((32, 32), np.uint8), 4, True, data],
    }[op]
    call, refused = getattr(_native.Ops(_native.usable_isas()[-1], False, lambda: 2), op), set()
    call(*good)
    for place, argument in enumerate(good):
        for bad in (*spoiled(argument), *FORMATS, 8):
            try:
                call(*good[:place], bad, *good[place + 1 :])
            except (ValueError, TypeError, OverflowError):
                refused.add(place)
    assert len(refused) == len(good)
    data.flags.writeable = False
    with pytest.raises(ValueError, match="data must be writable"):
        call(*good)


@pytest.mark.parametrize("threads", [1, 3, 40])
def test_reading_on_threads_fills_the_buffer_or_says_that_it_did_not(tmp_path, threads):
    content, buffer = np.random.default_rng(0).bytes(1_000_003), bytearray(999_998)
    (tmp_path / "file").write_bytes(content)
    with open(tmp_path / "file", "rb") as file:
        assert _native.read_file(file.fileno(), 5, buffer, threads) and buffer == content[5:]
        assert not _native.read_file(file.fileno(), 6, buffer, threads)
        assert not _native.read_file(-1, 0, buffer, threads)
        for arguments in [(-1, buffer, threads), (0, content, threads), (0, None, threads), (0, buffer, 0)]:
            with pytest.raises(ValueError):
                _native.read_file(file.fileno(), *arguments)
