"""The multi-token prediction layer."""

import pytest
import tiny
import torch
from generating import assert_same, run, with_draft
from helpers import EXACT_BACKENDS, assert_close, left_padded, load, load_stock, prompt

import moezoo
from moezoo.engine import drafting
from moezoo.engine.drafting import DraftLayerDrafter, DraftLength, likely_tokens

GLMS = ["glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "glm5_next"]


def plain_draft_model(folder, family, scratch):
    """The draft block, its norm and the head as a one-layer transformers model, and the step that makes its input."""
    tensors, config = tiny.read(folder), load(folder).config.get_text_config()
    start = f"model.{'language_model.' * (family == 'glm5_next')}layers.{config.num_hidden_layers}."
    draft = {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
    if family == "glm5_next":
        host = tiny.glm5_next(
            scratch, num_hidden_layers=1, layer_types=["indexed_attention"], mlp_layer_types=["sparse"]
        )
    else:
        host = tiny.FAMILIES[family](scratch, num_hidden_layers=1, first_k_dense_replace=0, mlp_layer_types=["sparse"])
    first = start.replace(f".{config.num_hidden_layers}.", ".0.")
    own = {first + name: tensor for name, tensor in draft.items()} | {
        first.replace("layers.0.", "norm.weight"): draft["shared_head.norm.weight"]
    }
    model = load_stock(tiny.store(host, {name: own.get(name, tensors.get(name)) for name in tiny.read(host)}))
    decoder = getattr(model.model, "language_model", model.model)
    if family == "glm5_next":  # hyper-connections that make a plain residual
        for connection in (decoder.layers[0].attn_hc, decoder.layers[0].ffn_hc):
            connection.forward = lambda x: (torch.ones(x.shape[:3]), torch.eye(4), x[:, :, 0])

    def rms(x, name):
        return x * (x.square().mean(-1, keepdim=True) + config.rms_norm_eps) ** -0.5 * draft[f"{name}.weight"]

    def state(hidden, next_ids):
        joined = torch.cat([rms(decoder.embed_tokens(next_ids), "enorm"), rms(hidden, "hnorm")], -1)
        return decoder(inputs_embeds=joined @ draft["eh_proj.weight"].T).last_hidden_state

    return state, model.lm_head


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
@pytest.mark.parametrize("family", GLMS)
def test_draft_logits_equal_a_plain_computation(own_checkpoint, tmp_path, family, backend):
    """Three steps in each of three rounds, so the draft layer's own cache is rolled back in between."""
    folder, drafted = with_draft(own_checkpoint, family), []
    model, (state, head) = load(folder, backend, mtp=True), plain_draft_model(folder, family, tmp_path)
    model.mtp.register_forward_hook(lambda _, __, out: drafted.append(model.lm_head(out[:, -1])))
    out = run(model, prompt(1, 20), use_mtp=True, num_assistant_tokens=3, max_new_tokens=8)
    assert out.draft_acceptance == 0
    for round_, known in enumerate((21, 22, 23)):
        hidden = load_stock(folder)(out.sequences[:, : known - 1], output_hidden_states=True).hidden_states[-1]
        next_ids = out.sequences[:, 1:known]
        for step in range(3):
            last = state(hidden, next_ids)[:, -1:]
            assert_close(drafted[3 * round_ + step], head(last)[:, 0])
            hidden, next_ids = torch.cat([hidden, last], 1), torch.cat([next_ids, head(last).argmax(-1)], 1)


@pytest.mark.parametrize("family", GLMS)
def test_rejected_drafts_change_nothing(own_checkpoint, family):
    model, (ids, mask) = load(with_draft(own_checkpoint, family), mtp=True), (x[:1] for x in left_padded((17, 20)))
    for sample in (False, True):
        expected = run(model, ids, mask, do_sample=sample)
        assert_same(run(model, ids, mask, do_sample=sample, use_mtp=True), expected)
        cache = model(ids[:, :9], attention_mask=mask[:, :9]).cache
        assert_same(
            run(
                model,
                ids,
                mask,
                do_sample=sample,
                use_mtp=True,
                num_assistant_tokens=5,
                cache=cache,
                prefill_chunk_size=4,
            ),
            expected,
        )


@pytest.mark.parametrize("family", GLMS)
def test_accepted_drafts_change_nothing(own_checkpoint, family):
    """The blocks add little, so the next token mostly follows from the last, and the draft layer knows that rule."""
    folder = with_draft(own_checkpoint, family)
    tensors = tiny.read(folder)
    for name, tensor in tensors.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            tensor.mul_(0.003)
        elif name.endswith("eh_proj.weight"):
            tensor.copy_(torch.eye(64, 128))
        elif name.endswith(("enorm.weight", "shared_head.norm.weight", "model.norm.weight")):
            tensor.fill_(1)
    model, passes = load(tiny.store(folder, tensors), mtp=True), []
    expected = run(model, prompt(1, 20), max_new_tokens=40)
    model.model.register_forward_hook(lambda *_: passes.append(1))
    out = run(model, prompt(1, 20), max_new_tokens=40, use_mtp=True)
    assert_same(out, expected)
    assert out.draft_acceptance > 0.5 and len(passes) < 20


def test_the_number_of_drafts_follows_their_acceptance(own_checkpoint):
    length = DraftLength(3)
    assert [length.next(3, 3) for _ in range(6)][-1] == 1
    assert [length.next(1, 0) for _ in range(30)][-1] == 3
    model, sizes = load(with_draft(own_checkpoint, "glm4_moe"), mtp=True), []
    model.model.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape[1]))
    for options, later in [({}, 2), (dict(num_assistant_tokens=3), 4)]:  # random drafts are all rejected
        sizes.clear()
        run(model, prompt(1, 20), use_mtp=True, max_new_tokens=12, **options)
        assert (sizes[1], sizes[5]) == (4, later)


@pytest.mark.parametrize("backend", EXACT_BACKENDS)
def test_drafts_come_from_the_part_of_the_vocabulary_that_the_text_uses(own_checkpoint, backend, monkeypatch):
    monkeypatch.setattr(drafting, "COMMON_TOKENS", 50)
    assert [likely_tokens(torch.tensor([[7] * n + [200] * (100 - n)])) for n in (97, 90)] == [50, 201]
    model = load(with_draft(own_checkpoint, "glm4_moe"), backend, mtp=True, quantize="int8")
    hidden = torch.randn(9, 1, 64)
    expected = (hidden @ model.lm_head.stored.dequantize()[:50].T).argmax(-1)
    assert torch.equal(DraftLayerDrafter(model, 3).choose(hidden, 50), expected)
    assert_same(run(model, prompt(1, 60) % 50, use_mtp=True), run(model, prompt(1, 60) % 50))


def test_its_own_embedding_and_head_are_optional(own_checkpoint):
    folder, outputs = own_checkpoint("glm4_moe", mtp=True), []
    for unwanted in ((), ("3.embed_tokens.weight", "shared_head.head.weight")):
        model = load(
            tiny.store(folder, {n: t for n, t in tiny.read(folder).items() if not n.endswith(unwanted)}), mtp=True
        )
        model.mtp.register_forward_hook(lambda _, __, out: outputs.append(out))
        run(model, prompt(), use_mtp=True, max_new_tokens=3, num_assistant_tokens=1)
    assert len(outputs) >= 2 and torch.equal(outputs[0], outputs[len(outputs) // 2])


@pytest.mark.parametrize("family", ["glm4_moe", "gpt_oss"])
def test_a_checkpoint_without_the_layer_is_refused_at_load(checkpoint, family):
    with pytest.raises(moezoo.CheckpointError, match=r"no draft \(MTP\) layer"):
        load(checkpoint(family), mtp=True)


@pytest.mark.every_family
@pytest.mark.parametrize("family", ["qwen3_next", "nemotron_h"])
def test_a_draft_layer_under_its_own_prefix_equals_a_plain_computation(checkpoint, tmp_path, family):
    """The oracle is transformers' model of that depth, holding the draft layer's blocks and final norm."""
    folder = checkpoint(family, mtp=True)
    stored = tiny.read(folder)
    if family == "qwen3_next":
        host = tiny.qwen3_next(tmp_path, num_hidden_layers=1, layer_types=["full_attention"])
        prefix, offset, norm = "model.", 1, "mtp.norm"
        enorm, hnorm, projection = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc"
    else:
        host = tiny.nemotron_h(tmp_path, hybrid_override_pattern="*E")
        prefix, offset, norm = "backbone.", 0, "mtp.layers.1.final_layernorm"
        enorm, hnorm, projection = (f"mtp.layers.0.{name}" for name in ("enorm", "hnorm", "eh_proj"))
    own = {name.replace("mtp.", prefix): tensor for name, tensor in stored.items() if name.startswith("mtp.layers.")}
    own |= dict.fromkeys(("model.norm.weight", "backbone.norm_f.weight"), stored[f"{norm}.weight"])
    decoder = load_stock(tiny.store(host, {name: own.get(name, t) for name, t in tiny.read(host).items()})).model

    def rms(x, name):
        return x * (x.square().mean(-1, keepdim=True) + 1e-3) ** -0.5 * (offset + stored[f"{name}.weight"])

    hidden, embeddings = torch.randn(2, 1, 9, 64)
    joined = torch.cat([rms(embeddings, enorm), rms(hidden, hnorm)], -1) @ stored[f"{projection}.weight"].T
    model = load(folder, mtp=True)
    drafted = model.mtp(hidden, embeddings, model.model.new_step(torch.arange(9)[None]))
    assert_close(drafted, decoder(inputs_embeds=joined, use_cache=False).last_hidden_state)
