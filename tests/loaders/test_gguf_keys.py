"""What a GGUF file's keys decide, and what the tensors decide where a key is absent."""

import math
from dataclasses import replace

import gguf_files
import llama_cpp_tools
import numpy as np
import pytest
import tiny
import torch
from gguf import GGUFValueType as Kind
from helpers import assert_close, load_stock, prompt

import moezoo
from moezoo import CheckpointError
from moezoo.loaders.opening import open_checkpoint
from moezoo.models import granitemoe, register_family

KINDS = {float: Kind.FLOAT32, int: Kind.INT32, str: Kind.STRING, bool: Kind.BOOL}
# The indexer's norm has a fixed epsilon, which the converter only restates.
UNUSED_KEYS = {"glm5-next.attention.layer_norm_epsilon"}


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return {family: gguf_files.read(llama_cpp_tools.stored(family, folder)) for family in llama_cpp_tools.SMALL}


@pytest.fixture
def edited(contents, tmp_path):
    """edited(family, {key: a value, or None to remove it}, {tensor: likewise}) -> the file"""

    def edited(family, key_changes, tensor_changes=None):
        keys, tensors = contents[family]
        keys = dict(keys)
        for name, value in key_changes.items():
            is_global = name.startswith(("general.", "tokenizer."))
            name = name if is_global else f"{keys['general.architecture'][0]}.{name}"
            keys[name] = None if value is None else (value, [KINDS[type(value)]])
        tables = keys, tensors | (tensor_changes or {})
        kept = ({name: own for name, own in table.items() if own is not None} for table in tables)
        return gguf_files.write(tmp_path / "edited.gguf", *kept)

    return edited


@pytest.mark.parametrize("family", llama_cpp_tools.SMALL)
def test_every_real_valued_key_must_be_finite_and_not_zero(contents, edited, family):
    reals = [name for name, (_, kinds) in contents[family][0].items() if kinds[-1] == Kind.FLOAT32]
    assert len(reals) >= 2
    for name in set(reals) - UNUSED_KEYS:
        for value in (math.inf, math.nan, -1.0 if name.endswith("log_multiplier") else 0.0):  # its 0 means none
            with pytest.raises(CheckpointError, match=f"{name} must be"):
                moezoo.from_pretrained(edited(family, {name.partition(".")[2]: value}))


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("glm4_moe", "expert_weights_scale", 0.0),
        ("glm4_moe", "expert_weights_scale", -1.8),
        ("glm4_moe", "context_length", 0),
        ("glm4_moe", "rope.freq_base", "500"),
        ("glm4_moe", "general.sampling.temp", math.inf),
        ("glm4_moe", "general.sampling.top_p", 1.5),
        ("glm4_moe_lite", "attention.temperature_scale", 0.1),
        ("glm5_next", "swiglu_clamp_shexp", 3.0),
        ("gpt_oss", "rope.scaling.attn_factor", 1.2),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(edited, family, name, value):
    with pytest.raises(CheckpointError, match=name):
        moezoo.from_pretrained(edited(family, {name: value}))


def test_a_files_sampling_settings(edited):
    def generated(**keys):
        file = edited("granitemoe", {f"general.sampling.{name}": value for name, value in keys.items()})
        torch.manual_seed(0)
        return moezoo.from_pretrained(file).generate(prompt(1, 5), max_new_tokens=12).tolist()

    greedy = generated()
    assert generated(temp=0.0, top_k=40) == generated(temp=5.0, top_k=1) == greedy
    assert greedy != generated(temp=5.0, top_k=-1) == generated(temp=5.0, top_k=288) != generated(temp=5.0, top_k=50)


def test_a_rope_factor_with_no_type_is_linear(edited, tmp_path):
    folder = llama_cpp_tools.small_checkpoint("granitemoe", tmp_path / "source")
    tiny.edit_config(folder, rope_parameters=dict(rope_type="linear", factor=3.0, rope_theta=500.0))
    model = moezoo.from_pretrained(edited("granitemoe", {"rope.scaling.factor": 3.0}), exact=True)
    assert_close(model(prompt()).logits, load_stock(folder)(prompt()).logits)


def test_a_tied_falcon_says_what_its_file_has_lost(edited):
    with pytest.warns(UserWarning, match="scale of its logits"):
        moezoo.from_pretrained(edited("falcon_h1", {}, {"output.weight": None}))


@pytest.mark.parametrize("tokenizer", ["deepseek-v3", "llama-bpe"])
def test_a_deepseek2_file_that_is_not_glms_opens_if_it_routes_as_deepseek_v3(contents, edited, tmp_path, tokenizer):
    yarn = dict(type="yarn", factor=40.0, original_context_length=16, yarn_log_multiplier=0.1)
    keys = {f"rope.scaling.{name}": value for name, value in yarn.items()}
    keys |= {"tokenizer.ggml.pre": tokenizer, "expert_gating_func": 2}
    with pytest.raises(CheckpointError, match="expert_group_count"):
        moezoo.from_pretrained(
            edited("glm4_moe_lite", keys | dict(expert_group_count=None, expert_group_used_count=None))
        )
    no_biases = {name: None for name in contents["glm4_moe_lite"][1] if "exp_probs_b" in name}
    with pytest.raises(CheckpointError, match="route as V3"):
        moezoo.from_pretrained(edited("glm4_moe_lite", keys | dict(expert_gating_func=None), no_biases))

    folder = llama_cpp_tools.small_checkpoint("glm4_moe_lite", tmp_path / "source")
    rope = dict(rope_type="yarn", rope_theta=500.0, factor=40.0, original_max_position_embeddings=16)
    rope |= dict(mscale=1.0, mscale_all_dim=1.0)
    tiny.edit_config(folder, model_type="deepseek_v3", first_k_dense_replace=1, rope_parameters=rope)
    deepseek = load_stock(folder)
    assert type(deepseek).__name__ == "DeepseekV3ForCausalLM"
    model = moezoo.from_pretrained(edited("glm4_moe_lite", keys), exact=True)
    assert model.config.model_type == "deepseek_v3"
    assert_close(model(prompt()).logits, deepseek(prompt()).logits)


def test_glm_4_7_flash_needs_no_key_for_its_one_group(edited):
    keys = {"expert_group_count": None, "expert_group_used_count": None}
    keys |= {"attention.key_length_mla": 200, "attention.value_length_mla": 256}
    assert open_checkpoint(edited("glm4_moe_lite", keys)).config.n_group == 1


@pytest.mark.parametrize("context", [4096, 1 << 20])
def test_the_tensors_tell_which_layers_share_an_indexer(contents, edited, tmp_path, context):
    tensors = contents["glm_moe_dsa"][1]
    keys = {"attention.indexer.types": None, "context_length": context}
    copies = {name.replace("blk.0", "blk.1"): tensor for name, tensor in tensors.items() if "blk.0.indexer" in name}
    expected = load_stock(llama_cpp_tools.small_checkpoint("glm_moe_dsa", tmp_path / "source"))(prompt()).logits
    for filling in ({}, copies):
        model = moezoo.from_pretrained(edited("glm_moe_dsa", keys, filling), exact=True, latent_norm_eps=1e-6)
        assert_close(model(prompt()).logits, expected)

    def kinds(filling):
        return open_checkpoint(edited("glm_moe_dsa", keys | dict(block_count=4), filling)).config.indexer_types

    last = {name.replace("blk.1", "blk.3"): 3 * tensor for name, tensor in copies.items()}
    own = {name: 2 * tensor for name, tensor in copies.items()} | last
    untrained = {f"blk.{layer}.indexer.k_norm.weight": np.ones(16, np.float32) for layer in range(4)}
    assert kinds(own) == kinds(own | untrained) == ["full"] * 4
    assert kinds(copies | last | untrained) == ["full", "shared", "full", "full"]


@pytest.mark.parametrize("family", ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next"])
@pytest.mark.parametrize("end", ["<|user|>", "<|observation|>"])
def test_a_glm_stops_at_an_end_that_its_file_does_not_list(contents, edited, family, end):
    keys, tensors = contents[family]
    token = keys["tokenizer.ggml.tokens"][0].index(end)
    unlisted = {"tokenizer.ggml.eot_token_id": None, "tokenizer.ggml.eom_token_id": None}
    first = int(moezoo.from_pretrained(edited(family, unlisted))(prompt(1, 5)).logits[0, -1].argmax())
    head = tensors["output.weight"].copy()
    head[token] = 2 * head[first]
    model = moezoo.from_pretrained(edited(family, unlisted, {"output.weight": head}))
    assert model.generate(prompt(1, 5), max_new_tokens=4)[0, 5:].tolist() == [token]
    engine = moezoo.Engine(model)
    request = engine.add(prompt(1, 5), max_new_tokens=4)
    while engine.busy:
        engine.step()
    assert request.tokens == [token]


def test_a_family_from_outside_replaces_ours_and_may_read_a_key_that_ours_refuses(edited):
    def fields(key):
        return granitemoe.gguf_fields(key) | dict(logits_scaling=key("final_logit_softcapping"))

    original = moezoo.from_pretrained(edited("granitemoe", {}), exact=True)
    expected = original(prompt()).logits * original.config.logits_scaling / 30
    file = edited("granitemoe", {"final_logit_softcapping": 30.0})
    register_family(replace(granitemoe.FAMILY, gguf=replace(granitemoe.GGUF, fields=fields)))
    try:
        assert_close(moezoo.from_pretrained(file, exact=True)(prompt()).logits, expected)
    finally:
        register_family(granitemoe.FAMILY)
    with pytest.raises(CheckpointError, match="final_logit_softcapping"):
        moezoo.from_pretrained(file)


def test_an_array_may_stand_for_a_key_only_if_the_layers_agree(contents, tmp_path):
    def opened(heads):
        keys, tensors = contents["granitemoe"]
        array = [*[2] * (keys["granitemoe.block_count"][0] - 1), heads], [Kind.ARRAY, Kind.INT32]
        keys = keys | {"granitemoe.attention.head_count_kv": array}
        return open_checkpoint(gguf_files.write(tmp_path / "arrays.gguf", keys, tensors))

    assert opened(2).config.num_key_value_heads == 2
    with pytest.raises(CheckpointError, match="head_count_kv differs between layers"):
        opened(1)
