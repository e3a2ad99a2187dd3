"""Every family against transformers in float32, and the rounding paths against the exact ones."""

import copy
import json
import pickle

import pytest
import torch
from helpers import (
    EXACT_BACKENDS,
    FAMILIES,
    assert_close,
    in_pieces,
    left_padded,
    load,
    load_stock,
    prompt,
    quick_for,
    rounding_errors,
    stock,
)
from shapes import SHAPES

import moezoo
from moezoo.loaders.summary import summarize

SENSITIVE = "glm5_next", "qwen3_next", "qwen3_5_moe", "granitemoehybrid", "deepseek_v4"
YARN = dict(rope_type="yarn", rope_theta=500.0, factor=4.0, original_max_position_embeddings=16)
VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("gpt_oss", dict(mxfp4=True)),
    ("glm4_moe", dict(use_qk_norm=False, attention_bias=False, norm_topk_prob=False, n_shared_experts=2)),
    ("glm4_moe_lite", dict(rope_interleave=False, attention_bias=True)),
    ("glm_moe_dsa", dict(shared_indexers=True)),
    ("falcon_h1", dict(mamba_rms_norm=False, tie_word_embeddings=True, mamba_conv_bias=False)),
    ("falcon_h1", dict(mamba_norm_before_gate=True)),
    ("glm5_next", dict(linear_lower_bound=None, index_kpool_always_select_tail=False)),
    ("mixtral", dict(sliding_window=8, head_dim=24)),
    ("qwen3_moe", dict(norm_topk_prob=False, attention_bias=True, use_sliding_window=True, sliding_window=8)),
    ("qwen3_next", dict(decoder_sparse_step=2, attention_bias=True, linear_num_value_heads=2)),
    ("gemma4", dict(attention_k_eq_v=False, attention_bias=True, final_logit_softcapping=None)),
    ("nemotron_h", dict(hybrid_override_pattern="M-*E", moe_latent_size=32, use_conv_bias=False)),
    ("granitemoehybrid", dict(position_embedding_type="rope", mamba_n_groups=2, attention_bias=True)),
    ("granitemoehybrid", dict(num_local_experts=0, num_experts_per_tok=0)),
]


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize(("family", "overrides"), VARIANTS, ids=lambda v: v if isinstance(v, str) else "-".join(v))
def test_logits_equal_transformers(checkpoint, family, overrides, backend):
    folder, (ids, mask) = checkpoint(family, **overrides), left_padded()
    model = load(folder, backend)
    reference = stock(checkpoint(family, **{name: value for name, value in overrides.items() if name != "mxfp4"}))
    expected = reference(ids[1:2], attention_mask=mask[1:2]).logits
    for sizes in ([40], [5, 8, 27], [1, 2, 10, 17, 10], 1):
        assert_close(in_pieces(model, ids[1:2], sizes), expected)

    alone = torch.cat([reference(row[real.bool()][None]).logits[0] for row, real in zip(ids, mask, strict=True)])
    assert_close(model(ids, attention_mask=mask).logits[mask.bool()], alone)
    cache = model.new_cache()
    spans = [(0, 9), (9, 36), (36, 37), (37, 40)]
    pieces = [model(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for a, b in spans]
    assert_close(torch.cat(pieces, 1)[mask.bool()], alone)
    on_the_right = torch.stack([row.roll(int(real.sum())) for row, real in zip(ids, mask, strict=True)])
    assert_close(model(on_the_right, attention_mask=mask.flip(1)).logits[mask.flip(1).bool()], alone)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_prompts_longer_than_every_chunk(checkpoint, family, backend):
    ids = prompt(length=300)
    errors = (
        in_pieces(load(checkpoint(family), backend), ids, [290, 9, 1]) - stock(checkpoint(family))(ids).logits
    ).abs()
    assert errors.max() < 1e-4


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("granitemoe", dict(rope_parameters=YARN | dict(attention_factor=1.2))),
        ("granitemoe", dict(rope_parameters=dict(rope_type="linear", rope_theta=500.0, factor=3.0))),
        ("glm4_moe", dict(rope_parameters=YARN | dict(partial_rotary_factor=0.5))),
        ("glm4_moe_lite", dict(rope_parameters=YARN | dict(mscale=0.7, mscale_all_dim=1.3))),
        ("falcon_h1", dict(mamba_proj_bias=True, time_step_limit=(0.1, 0.3))),
    ],
)
def test_rare_settings(tmp_path, family, overrides):
    """With Falcon's two, only transformers' unpadded single pass is right."""
    import tiny

    folder, (ids, mask) = tiny.FAMILIES[family](tmp_path, **overrides), left_padded((37, 40))
    model, expected = load(folder), load_stock(folder)(ids[:1, 3:]).logits
    assert_close(in_pieces(model, ids[:1, 3:], [30, 1, 1, 5]), expected)
    assert_close(model(ids, attention_mask=mask).logits[:1, 3:], expected)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "format", quick_for("bfloat16", "int4", among=["float32", "bfloat16", "float16", "int8", "int4"])
)
def test_rounding_paths_stay_near_the_exact_ones(checkpoint, family, format):
    """The bounds of docs/accuracy.md. They are on the median token and, with no flipped choice, on the worst."""
    options = dict(quantize=format) if "int" in format else dict(dtype=format)
    exact, rounding = (load(checkpoint(family), exact=exact, **options) for exact in (True, False))
    ids = prompt(4, 10 if family in ("glm_moe_dsa", "glm5_next", "deepseek_v32") else 40)
    expected = exact(ids).logits
    assert_close(load(checkpoint(family), "torch", **options)(ids).logits, expected)
    bound = {"int8": 0.05, "int4": 0.05, "bfloat16": 0.01}.get(format, 0.001) * (2.5 if family in SENSITIVE else 1)
    for sizes in (ids.shape[1], 1):
        errors = (in_pieces(rounding, ids, sizes) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert 0 < errors.median() < bound
        assert rounding_errors(exact, rounding, prompt(2, 20), min(sizes, 20)).max() < 4 * bound


@pytest.mark.parametrize("family", FAMILIES)
def test_hidden_states_router_logits_loss_and_embeddings(checkpoint, family):
    model, reference, ids = load(checkpoint(family)), stock(checkpoint(family)), prompt(2, 12)
    labels = ids.masked_fill(ids % 5 == 0, -100)
    ours = model(ids, labels=labels, output_hidden_states=True, output_router_logits=True)
    assert_close(ours.hidden_states, reference(ids, output_hidden_states=True).hidden_states)
    routed = {} if family == "falcon_h1" else dict(output_router_logits=True)  # which adds the auxiliary loss
    given = dict(input_ids=ids) if family == "deepseek_v4" else dict(inputs_embeds=model.get_input_embeddings()(ids))
    assert_close(model(**given, logits_to_keep=3).logits, ours.logits[:, -3:])
    if family == "gemma4":  # transformers gives probabilities as its router logits
        return assert_close(ours.loss, reference(ids, labels=labels).loss)
    assert_close(ours.loss, reference(ids, labels=labels, **routed).loss)
    assert_close(
        ours.router_logits, () if family == "falcon_h1" else reference(ids, output_router_logits=True).router_logits
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_equal_transformers(checkpoint, family, tmp_path):
    """One step of descent on each side; our result is saved and read by transformers, which lines up the names."""
    ours, theirs, ids = load(checkpoint(family), "torch"), load_stock(checkpoint(family)), prompt(2, 20)
    for model in (ours, theirs):
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        torch.optim.SGD(model.parameters(), lr=1.0).step()
    ours.save_pretrained(tmp_path)
    assert_close(load_stock(tmp_path).state_dict(), theirs.state_dict(), 2e-5)
    assert not torch.equal(theirs.lm_head.weight, stock(checkpoint(family)).lm_head.weight)


@pytest.mark.parametrize("family", ["glm4_moe", "falcon_h1", "glm5_next"])
def test_the_native_backend_drops_no_gradient(checkpoint, family):
    gradients = []
    for backend in EXACT_BACKENDS:
        model = load(checkpoint(family), backend).requires_grad_(False)
        weight = model.model.layers[0].self_attn.k_proj.weight.requires_grad_()
        with torch.enable_grad():
            model(prompt(1, 6), labels=prompt(1, 6)).loss.backward()
        gradients.append(weight.grad)
    assert gradients[0].abs().max() > 1e-3
    assert_close(*gradients, 1e-5)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("tokens", [1, 30])
def test_hooks_fire_and_can_change_the_output(checkpoint, backend, tokens):
    model, ids = load(checkpoint("glm4_moe"), backend), prompt(1, tokens)
    plain = model(ids).logits
    for name in [
        "",
        "self_attn",
        "self_attn.k_proj",
        "self_attn.q_norm",
        "mlp",
        "mlp.experts",
        "mlp.shared_experts.up_proj",
        "mlp.router",
    ]:
        module, seen = model.model.layers[1].get_submodule(name), []
        with module.register_forward_hook(lambda _, inputs, out, seen=seen: seen.append(inputs[0])):
            assert_close(model(ids).logits, plain, 1e-5)
        assert len(seen) == 1 and isinstance(seen[0], torch.Tensor)
    with model.model.layers[1].mlp.router.register_forward_hook(lambda _, __, out: (out[0], out[1] * 0)):
        assert (model(ids).logits - plain).abs().max() > 0.1


@torch.no_grad()
def test_changed_and_replaced_weights_take_effect(checkpoint):
    models = [load(checkpoint("granitemoe"), backend) for backend in EXACT_BACKENDS]
    before = models[1](prompt(1, 3)).logits
    for model in models:
        attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
        attention.o_proj.weight.data = attention.o_proj.weight.data.T
        attention.v_proj.weight = torch.nn.Parameter(attention.v_proj.weight * 2)
        experts.up_proj.weight.mul_(3)
    assert (models[1](prompt(1, 3)).logits - before).abs().max() > 0.1
    assert_close(*(model(prompt(1, 3)).logits for model in models))


@pytest.mark.parametrize("family", ["gpt_oss", "falcon_h1"])
def test_models_and_caches_can_be_copied(checkpoint, family):
    model, ids = load(checkpoint(family), quantize="int8"), prompt()
    cache = model(ids[:, :38], cache=model(ids[:, :1]).cache).cache
    model(ids[:, :1], cache=cache)
    twins = [(copy.deepcopy(model), copy.deepcopy(cache)), pickle.loads(pickle.dumps((model, cache)))]
    expected = [model(ids[:, i : i + 1], cache=cache).logits for i in (38, 39)]
    for twin, its_cache in twins:
        assert_close([twin(ids[:, i : i + 1], past_key_values=its_cache).logits for i in (38, 39)], expected, 0)


def test_the_latent_epsilon_follows_the_config(checkpoint):
    folder = checkpoint("glm4_moe_lite")
    default, configured, stocks = (
        moezoo.from_pretrained(folder, exact=True, latent_norm_eps=eps)(prompt()).logits for eps in (None, 1e-3, 1e-6)
    )
    assert torch.equal(default, configured) and (default - stocks).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("Granite-3.1-1B", 1_334_628_352),
        ("GPT-OSS-20B", 20_914_757_184),
        ("GPT-OSS-120B", 116_829_156_672),
        ("GLM-4.5-Air", 106_852_245_504),
        ("GLM-4.6", 352_797_814_784),
        ("GLM-4.7-Flash", 29_943_390_976),
        ("GLM-5", 743_911_199_232),
        ("GLM-5.2", 743_377_000_704),
        ("GLM-5.3-Flash", 313_890_426_878 - 563_627_008),  # less the vision tower
        ("Falcon-H1-0.5B", 521_411_104),
    ],
)
def test_published_shapes_have_their_parameter_counts(tmp_path, name, parameters):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    assert summarize(tmp_path)["total_parameters"] == parameters


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(input_ids=torch.tensor([[256]])), "vocabulary is 0 to 255"),
        (dict(input_ids=torch.tensor([[-1]])), "vocabulary"),
        (dict(input_ids=torch.zeros(1, 0, dtype=torch.long)), "at least one token"),
        (dict(input_ids=torch.ones(1, 2)), "integer tensor"),
        (dict(input_ids=None), "either input_ids or inputs_embeds"),
        (dict(attention_mask=torch.ones(1, 2)), r"attention_mask must be \[1, 4\]"),
        (dict(position_ids=torch.ones(1, 2)), "position_ids"),
        (dict(cache=()), "not from this model"),
        (dict(pixel_values_videos=torch.ones(1)), "video is not supported"),
        (dict(atention_mask=torch.ones(1, 4)), "no argument 'atention_mask'"),
    ],
)
def test_bad_inputs_are_named(checkpoint, arguments, message):
    with pytest.raises(ValueError, match=message):
        load(checkpoint("glm5_next"))(**(dict(input_ids=prompt(1, 4)) | arguments))


def test_a_cache_from_inference_mode_works_outside_it(checkpoint):
    model, ids = load(checkpoint("falcon_h1")), prompt()
    with torch.inference_mode():
        cache = model(ids[:, :30]).cache
        cache.reorder_cache(torch.tensor([0]))
    assert_close(model(ids[:, 30:], cache=cache).logits, model(ids).logits[:, 30:])


def test_gradients_pass_through_quantised_weights_without_keeping_them_widened(checkpoint):
    gradients, kept = [], []
    for options in (dict(backend="torch"), dict(exact=True), dict(exact=False)):
        model = load(checkpoint("granitemoe"), quantize="int8", **options)
        x = model.get_input_embeddings()(prompt(1, 2)).requires_grad_()
        with torch.enable_grad():
            with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t):
                loss = model(inputs_embeds=x, labels=prompt(1, 2)).loss
            loss.backward()
        gradients.append(x.grad)
    assert gradients[0].abs().max() > 1e-3 and max(kept) < 32 * 64
    assert_close(*gradients[:2])
    assert (gradients[2] - gradients[0]).norm() < 0.05 * gradients[0].norm()  # of a pass with rounded inputs
