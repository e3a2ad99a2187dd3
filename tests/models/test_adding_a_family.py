"""The family that docs/adding-a-family.md adds batches, replays, verifies and opens from GGUF."""

import cProfile
import re

import gguf
import pytest
import torch
import transformers
from helpers import ROOT, assert_close, in_pieces
from safetensors.torch import load_file

import moezoo
from moezoo.models.family import FAMILIES

IDS = torch.randint(3, 96, (2, 20), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that the page's code defines."""
    scope = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("page"))
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.DOTALL):
            exec(code, scope)
    yield scope
    del FAMILIES["lfm2_moe"]


@pytest.fixture(scope="module")
def stock(page):
    """With no neutral norm or bias."""
    torch.manual_seed(0)
    model = transformers.Lfm2MoeForCausalLM(page["config"]).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith(("norm.weight", "expert_bias")):
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model


@pytest.fixture(scope="module")
def folder(stock, tmp_path_factory):
    stock.save_pretrained(folder := tmp_path_factory.mktemp("lfm2"))
    return folder


def test_requests_share_each_pass_and_get_transformers_tokens(stock, folder):
    model = moezoo.from_pretrained(folder, exact=True)
    engine = moezoo.Engine(model)
    prompts = [IDS[:1, :1], IDS[1:, :9]]
    requests = [engine.add(ids, max_new_tokens=6) for ids in prompts]
    tokens = []
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, out: tokens.append(out.shape[:2].numel()))
    while engine.busy:
        engine.step()
    assert tokens == [10] + [2] * 5
    for request, ids in zip(requests, prompts, strict=True):
        assert request.tokens == stock.generate(ids, max_new_tokens=6)[0, ids.shape[1] :].tolist()


@pytest.mark.parametrize("replay", [True, False])
def test_decoding_replays_the_mixers_forward(page, stock, folder, replay):
    model = moezoo.from_pretrained(folder, replay=replay)
    engine = moezoo.Engine(model)
    engine.add(IDS[:1, :5], max_new_tokens=12, eos_token_id=[])
    for _ in range(4):
        engine.step()
    with cProfile.Profile() as profile:
        for _ in range(5):
            engine.step()
    calls = {entry.code: entry.callcount for entry in profile.getstats()}
    mixer = page["GatedConvolution"]
    assert calls[mixer.convolve.__code__] == 2 * 5
    assert calls.get(mixer.forward.__code__, 0) == (0 if replay else 2 * 5)


def test_it_verifies_against_transformers_and_a_fault_in_the_mixer_is_named(folder):
    model = moezoo.from_pretrained(folder)
    report = moezoo.verify(model, input_ids=IDS[:1])
    assert report.ok and report.reference.startswith("transformers"), report
    kinds = {check.kind for check in report.checks if check.part.startswith("model.layers.2")}
    assert kinds >= {"loader", "exact", "choice", "split", "cached", "padded", "replayed"}
    model.model.layers[2].self_attn.taps.data[:, :, 0] *= 1.05
    assert moezoo.verify(model, input_ids=IDS[:1]).first_divergence == "model.layers.2.self_attn"


def test_it_saves_under_the_publishers_names(folder, tmp_path):
    moezoo.from_pretrained(folder).save_pretrained(tmp_path)
    saved = {name: tensor for path in tmp_path.glob("*.safetensors") for name, tensor in load_file(path).items()}
    assert_close(saved, load_file(folder / "model.safetensors"), 0)


def test_a_pruned_model_records_its_count_in_the_familys_own_field(folder, tmp_path):
    model = moezoo.from_pretrained(folder, exact=True)
    moezoo.prune_experts(model, {1: [0, 2, 3, 5, 7], 2: [1, 2, 4, 5, 6]})
    model.save_pretrained(tmp_path)
    assert_close(transformers.Lfm2MoeForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def write_gguf(stock, path, kv_heads):
    """With the keys and the tensor names that the gguf package has for this architecture."""
    c = stock.config
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH.LFM2MOE])
    writer.add_block_count(c.num_hidden_layers)
    writer.add_context_length(c.max_position_embeddings)
    writer.add_embedding_length(c.hidden_size)
    writer.add_feed_forward_length(c.intermediate_size)
    writer.add_head_count(c.num_attention_heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_rope_freq_base(c.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(c.norm_eps)
    writer.add_expert_count(c.num_experts)
    writer.add_expert_used_count(c.num_experts_per_tok)
    writer.add_expert_feed_forward_length(c.moe_intermediate_size)
    writer.add_leading_dense_block_count(c.num_dense_layers)
    writer.add_shortconv_l_cache(c.conv_L_cache)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LFM2MOE, c.num_hidden_layers)
    for name, tensor in stock.model.state_dict(prefix="model.").items():
        name = re.sub(r"(experts\.\w+)$", r"\1.weight", name).replace("expert_bias", "expert_bias.bias")
        parts = {name: tensor.squeeze()}
        if "gate_up" in name:
            parts = dict(zip((name.replace("gate_up", own) for own in ("gate", "up")), tensor.chunk(2, 1), strict=True))
        for part, values in parts.items():
            writer.add_tensor(names.get_name(part, (".weight", ".bias")), values.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_it_opens_from_gguf(stock, tmp_path):
    model = moezoo.from_pretrained(write_gguf(stock, tmp_path / "lfm2.gguf", [0, 2, 0]), exact=True)
    assert_close(in_pieces(model, IDS, [1, 1, 15, 1, 2]), stock(IDS).logits)


def test_a_key_with_too_few_values_for_the_layers_is_named(stock, tmp_path):
    with pytest.raises(moezoo.CheckpointError, match="head_count_kv has 2 values for 3 layers"):
        moezoo.from_pretrained(write_gguf(stock, tmp_path / "lfm2.gguf", [0, 2]))
