"""`from_pretrained`, the model, its cache and `generate`, against transformers."""

import copy
import functools
import json
import shutil

import pytest
import tiny
import torch
import transformers
from helpers import FAMILIES, assert_close, left_padded, load, load_stock, prompt, stock

import moezoo

IDS = prompt(1, 20)
ONES = torch.ones_like(IDS)
shared = functools.cache(load)


@pytest.fixture
def folder(checkpoint):
    return checkpoint("glm4_moe")


@pytest.fixture
def model(folder):
    return shared(folder)


@functools.cache
@torch.no_grad()
def stock_logits(folder):
    return stock(folder)(IDS).logits


def typical_error(model, folder):
    """The median, since rounding may flip an expert for a few tokens."""
    return (model(IDS).logits - stock_logits(folder)).abs().median()


def test_the_names():
    names = "AutoModelForCausalLM CheckpointError ReplyParser from_pretrained parse_reply record_routing "
    names += "register_experts verify"
    assert set(names.split()) <= set(moezoo.__all__)


@pytest.mark.parametrize("backend", ["auto", "native", "torch"])
def test_backends(folder, backend):
    model = moezoo.AutoModelForCausalLM.from_pretrained(str(folder), backend=backend, exact=backend != "torch")
    assert_close(model(IDS).logits, stock_logits(folder))
    assert {parameter.requires_grad for parameter in model.parameters()} == {backend == "torch"}


def test_none_is_every_default(folder):
    names = "quantize backend exact dtype device gpu_experts expert_parallel mtp latent_norm_eps revision cache_dir "
    names += "token local_files_only subfolder"
    model = moezoo.from_pretrained(name_or_folder=folder, **dict.fromkeys(names.split()))
    assert torch.equal(model(IDS).logits, moezoo.from_pretrained(folder)(IDS).logits)
    assert typical_error(model, folder) < 0.005
    assert model.mtp is None


def test_quantize(folder, model):
    int8 = moezoo.from_pretrained(folder, quantize="int8")
    int4 = moezoo.from_pretrained(folder, quantize="int4")
    assert int4.get_memory_footprint() < int8.get_memory_footprint() < 0.45 * model.get_memory_footprint()
    assert typical_error(int8, folder) < 0.05
    assert typical_error(int4, folder) < 0.4


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16", "float16", torch.bfloat16], ids=str)
def test_dtype(folder, dtype):
    model = load(folder, dtype=dtype)
    held = model.model.layers[0].self_attn.q_proj.weight.dtype
    assert str(held).endswith("float32" if dtype == "auto" else str(dtype))
    assert_close(model(IDS).logits, stock_logits(folder))


@pytest.mark.parametrize("gpu_experts", [0, 3, {1: [6, 2], 2: [7]}], ids=str)
def test_gpu_experts(folder, gpu_experts):
    model = moezoo.from_pretrained(folder, exact=True, device="cpu", gpu_experts=gpu_experts)
    assert_close(model(IDS).logits, stock_logits(folder))


def test_latent_norm_eps(checkpoint):
    folder = checkpoint("glm4_moe_lite")
    default = moezoo.from_pretrained(folder, exact=True)(IDS).logits
    assert_close(load(folder, latent_norm_eps=1e-3)(IDS).logits, default)
    assert_close(load(folder, latent_norm_eps=1e-6)(IDS).logits, stock_logits(folder))
    assert (default - stock_logits(folder)).abs().max() > 1e-3


def test_the_hub_options_on_a_local_hub_cache(folder, tmp_path):
    repository = tmp_path / "models--someone--tiny"
    commit = "a" * 40
    shutil.copytree(folder, repository / "snapshots" / commit / "inner")
    (repository / "refs").mkdir()
    (repository / "refs/older").write_text(commit)
    options = dict(revision="older", cache_dir=tmp_path, token=False, local_files_only=True, subfolder="inner")
    model = moezoo.from_pretrained("someone/tiny", exact=True, **options)
    assert_close(model(IDS).logits, stock_logits(folder))


@pytest.mark.parametrize("name", ["quantize", "backend", "dtype", "device", "gpu_experts", "latent_norm_eps"])
def test_a_bad_argument_is_a_value_error(folder, name):
    with pytest.raises(ValueError):
        moezoo.from_pretrained(folder, **{name: "nonsense"})


@pytest.mark.parametrize("fault", ["missing", "stray"])
def test_a_fault_in_the_files_is_a_checkpoint_error_that_names_the_tensor(own_checkpoint, fault):
    folder = own_checkpoint("glm4_moe")
    tensors = tiny.read(folder)
    name = "model.norm.weight" if fault == "missing" else "model.stray.weight"
    if tensors.pop(name, None) is None:
        tensors[name] = torch.rand(3)
    with pytest.raises(moezoo.CheckpointError, match=name):
        moezoo.from_pretrained(tiny.store(folder, tensors))


def test_members(model, folder):
    assert isinstance(model, transformers.PreTrainedModel)
    assert isinstance(model.generation_config, transformers.GenerationConfig)
    assert model.config.model_type == "glm4_moe"
    assert model.config.n_routed_experts == 8
    assert model.device == torch.device("cpu")
    assert model.get_output_embeddings() is model.lm_head
    assert_close(model.get_input_embeddings()(IDS), stock(folder).get_input_embeddings()(IDS))
    assert model.get_memory_footprint() == sum(tensor.nbytes for tensor in tiny.read(folder).values())


def test_to_casts_only_float_matrices(folder):
    model = load(folder).to(torch.bfloat16).to("cpu")
    layer = model.model.layers[1]
    assert layer.self_attn.q_proj.weight.dtype == torch.bfloat16
    assert layer.mlp.router.weight.dtype == torch.float32
    assert layer.input_layernorm.weight.dtype == torch.float32
    assert_close(model(IDS).logits, stock_logits(folder))
    packed = load(folder, quantize="int8")
    before = packed(IDS).logits
    assert torch.equal(packed.to(torch.float16)(IDS).logits, before)


def test_every_argument_and_output_of_forward(model, folder):
    labels = IDS.masked_fill(torch.arange(20) < 5, -100)
    positions = 2 * torch.arange(20)[None] + 3
    arguments = dict(input_ids=IDS, attention_mask=ONES, position_ids=positions, cache=None, inputs_embeds=None)
    arguments |= dict(labels=labels, use_cache=True, logits_to_keep=0)
    arguments |= dict(output_hidden_states=True, output_router_logits=True)
    reference = stock(folder)
    routed = []
    with reference.model.layers[2].mlp.gate.register_forward_pre_hook(lambda _, inputs: routed.append(inputs[0])):
        expected = reference(IDS, ONES, positions, labels=labels, output_hidden_states=True)
    router_logits = routed[0].view(20, 64) @ reference.model.layers[2].mlp.gate.weight.T
    for out in (model(**arguments), model(*arguments.values())):
        assert_close(out.logits, expected.logits)
        assert_close(out.hidden_states, expected.hidden_states)
        assert len(out.router_logits) == 2
        assert_close(out.router_logits[1], router_logits)
        assert out.cache.get_seq_length() == 20
        assert out.past_key_values is out.cache
    assert_close(model(IDS, ONES, positions, labels=labels).loss, expected.loss)


def test_inputs_embeds_logits_to_keep_and_use_cache(model, folder):
    out = model(inputs_embeds=model.get_input_embeddings()(IDS), logits_to_keep=3, use_cache=False)
    assert_close(out.logits, stock_logits(folder)[:, -3:])
    assert out.cache is None


def test_padding_on_either_side_and_between(model, folder):
    mask = torch.ones(3, 24, dtype=torch.bool)
    mask[0, :4] = False
    mask[1, -4:] = False
    mask[2, 7:11] = False
    ids = torch.zeros(3, 24, dtype=torch.long).masked_scatter(mask, IDS.repeat(3, 1))
    logits = model(ids, attention_mask=mask.long()).logits
    assert_close(logits[mask].view(3, 20, -1), stock_logits(folder).expand(3, -1, -1))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_methods_of_a_cache(checkpoint, family):
    model = shared(checkpoint(family))
    expected = stock_logits(checkpoint(family))
    ids = torch.cat([prompt(1, 20, seed=1), IDS])
    cache = model.new_cache()
    assert cache.get_seq_length() == 0
    assert model(ids[:, :12], cache=cache).cache is cache
    cache.activate_past_recording()
    model(ids[:, 12:14], past_key_values=cache)
    model(prompt(2, 3, seed=2), cache=cache)
    cache.crop(-4)
    assert cache.get_seq_length() == 13
    twin = copy.deepcopy(cache)
    cache.reorder_cache(torch.tensor([1]))
    assert_close(model(IDS[:, 13:], cache=cache).logits, expected[:, 13:])
    assert_close(model(ids[:, 13:14], cache=twin).logits[1:], expected[:, 13:14])


def test_an_interrupted_pass_leaves_the_cache_as_it_was(checkpoint):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = shared(checkpoint("falcon_h1"))
    cache = model(IDS[:, :12]).cache
    with model.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(prompt(1, 3, seed=1), cache=cache)
    assert_close(model(IDS[:, 12:], cache=cache).logits, stock_logits(checkpoint("falcon_h1"))[:, 12:])


def test_floats_are_saved_for_transformers(model, folder, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert (tmp_path / "tokenizer.json").exists()
    assert_close(load_stock(tmp_path)(IDS).logits, stock_logits(folder))


def test_quantised_weights_are_saved_packed(folder, tmp_path):
    model = load(folder, quantize="int4")
    model.save_pretrained(tmp_path)
    index = json.loads((tmp_path / "moezoo.safetensors.index.json").read_text())
    assert {"format_version", "weight_map"} <= set(index)
    assert torch.equal(load(tmp_path)(IDS).logits, model(IDS).logits)


def test_gradients_equal_transformers(folder):
    ours = load(folder, "torch")
    theirs = load_stock(folder)
    frozen = load(folder)
    embeddings = frozen.get_input_embeddings()(IDS).requires_grad_()
    with torch.enable_grad():
        ours(IDS, labels=IDS).loss.backward()
        theirs(IDS, labels=IDS).loss.backward()
        frozen(inputs_embeds=embeddings, labels=IDS).loss.backward()
    for name in ("model.layers.0.self_attn.k_proj.weight", "model.layers.1.input_layernorm.weight"):
        assert_close(ours.get_parameter(name).grad, theirs.get_parameter(name).grad, 1e-5)
    by_token = torch.zeros(256, 64).index_add(0, IDS[0], embeddings.grad[0])
    assert_close(by_token, theirs.get_input_embeddings().weight.grad, 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_generates_greedily_from_a_padded_batch(checkpoint, family):
    ids, mask = left_padded((12, 9))
    out = shared(checkpoint(family)).generate(ids, attention_mask=mask, max_new_tokens=4)
    assert torch.equal(out[:, :12], ids)
    for row in (out[:1], out[1:, 3:]):
        assert torch.equal(row[:, -4:], stock(checkpoint(family))(row[:, :-1]).logits[:, -4:].argmax(-1))


MODES = {
    "sampled": dict(do_sample=True, temperature=0.7, top_k=40, top_p=0.9, min_p=0.02),
    "several samples": dict(do_sample=True, num_return_sequences=2),
    "beams": dict(num_beams=3, num_return_sequences=2),
    "sampled beams": dict(num_beams=2, do_sample=True),
    "penalties": dict(repetition_penalty=1.8, no_repeat_ngram_size=2),
    "processor": dict(logits_processor=transformers.LogitsProcessorList([lambda ids, scores: -scores])),
    "criterion": dict(stopping_criteria=transformers.StoppingCriteriaList([lambda ids, _: ids[:, -1] % 3 == 0])),
    "end tokens": dict(eos_token_id=list(range(1, 256, 4))),
    "no cache": dict(use_cache=False),
}


@pytest.mark.parametrize("mode", MODES)
def test_the_modes_of_generate(model, folder, mode):
    ids, mask = left_padded((12, 9))
    outputs = []
    for each in (model, stock(folder)):
        torch.manual_seed(1)
        outputs.append(each.generate(input_ids=ids, attention_mask=mask, max_new_tokens=5, **MODES[mode]))
    assert torch.equal(*outputs)


@functools.cache
def stock_text(folder):
    return stock(folder).generate(IDS, attention_mask=ONES, max_new_tokens=8)


@pytest.mark.parametrize("chunk", [None, 7])
def test_the_outputs_of_generate(model, folder, chunk):
    options = dict(attention_mask=ONES, max_new_tokens=3, repetition_penalty=1.5, return_dict_in_generate=True)
    options |= dict(output_scores=True, output_logits=True, output_hidden_states=True)
    out = model.generate(IDS, prefill_chunk_size=chunk, output_router_logits=True, **options)
    expected = stock(folder).generate(IDS, **options)
    for name in ("sequences", "scores", "logits", "hidden_states"):
        assert_close(getattr(out, name), getattr(expected, name))
    whole = model(out.sequences[:, :-1], output_router_logits=True).router_logits
    assert_close(torch.cat([step[1] for step in out.router_logits]), whole[1])
    assert out.cache.get_seq_length() == 22
    assert out.draft_acceptance is None


def test_the_scores_of_beams(model, folder):
    options = dict(attention_mask=ONES, max_new_tokens=3, num_beams=2, return_dict_in_generate=True, output_scores=True)
    out = model.generate(IDS, **options)
    expected = stock(folder).generate(IDS, **options)
    for name in ("sequences", "sequences_scores", "scores", "beam_indices"):
        assert_close(getattr(out, name), getattr(expected, name))


def test_generation_configs_and_inputs_embeds(folder):
    model = load(folder)
    given = transformers.GenerationConfig(max_new_tokens=4)
    assert torch.equal(model.generate(IDS, generation_config=given), stock_text(folder)[:, :24])
    model.generation_config.max_new_tokens = 2
    embeddings = model.get_input_embeddings()(IDS)
    assert torch.equal(model.generate(inputs_embeds=embeddings, attention_mask=ONES), stock_text(folder)[:, 20:22])


class Collector:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.flatten().tolist())

    def end(self):
        self.calls.append("end")


def test_a_streamer_and_stop_strings(model, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    options = dict(attention_mask=ONES, max_new_tokens=8, tokenizer=tokenizer)
    options |= dict(stop_strings=[tokenizer.decode(stock_text(folder)[0, 22:24])])
    streamer = Collector()
    out = model.generate(IDS, streamer=streamer, **options)
    assert torch.equal(out, stock_text(folder)[:, :24])
    assert streamer.calls == [IDS[0].tolist(), *out[0, 20:, None].tolist(), "end"]
    assert torch.equal(model.generate(IDS, assistant_model=model, **options), out)


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
@pytest.mark.parametrize(("name", "cached"), [("cache", 15), ("past_key_values", 19), ("cache", 20)])
def test_generate_continues_from_a_cache(checkpoint, family, name, cached):
    model = shared(checkpoint(family))
    cache = model(IDS[:, :cached]).cache
    out = model.generate(IDS, attention_mask=ONES, max_new_tokens=8, **{name: cache})
    assert torch.equal(out, stock_text(checkpoint(family)))
    assert cache.get_seq_length() == 27


def test_a_cache_of_one_row_serves_beams_and_remembers_its_tokens(model, folder):
    options = dict(attention_mask=ONES, max_new_tokens=4, num_beams=3, num_return_sequences=2)
    out = model.generate(IDS, cache=model(IDS[:, :15]).cache, **options)
    assert torch.equal(out, stock(folder).generate(IDS, **options))
    with pytest.raises(ValueError):
        model.generate(IDS, cache=model(prompt(1, 15, seed=1)).cache, max_new_tokens=1)


@pytest.mark.parametrize("drafter", ["lookup", "ours", "stock", "mtp"])
def test_drafting_keeps_greedy_text(checkpoint, folder, drafter):
    model = shared(checkpoint("glm4_moe", mtp=True), mtp=True)
    drafters = dict(
        lookup=dict(prompt_lookup_num_tokens=3),
        ours=dict(assistant_model=shared(folder)),
        stock=dict(assistant_model=stock(folder)),
        mtp=dict(use_mtp=True, num_assistant_tokens=2),
    )
    ids = torch.arange(1, 256)[None] if drafter == "lookup" else IDS  # the lookup then always finds a match
    options = dict(attention_mask=torch.ones_like(ids), max_new_tokens=8)
    out = model.generate(ids, return_dict_in_generate=True, **options, **drafters[drafter])
    assert torch.equal(out.sequences, stock(folder).generate(ids, **options))
    assert isinstance(model.mtp, torch.nn.Module)
    if drafter in ("ours", "stock"):  # these have the model's own weights
        assert out.draft_acceptance == 1
    else:
        assert 0 <= out.draft_acceptance < 1
