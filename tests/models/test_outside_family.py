"""Families from outside the package, with mixers of their own, as docs/adding-a-family.md describes them."""

import copy
import json

import plain
import pytest
import tiny
import torch
import transformers
from helpers import assert_close, in_pieces, left_padded, prompt
from plain import under
from torch import nn

import moezoo
from moezoo import ops
from moezoo.harness.reference import Reference, StockReference
from moezoo.layers import MLP, Attention, Embedding, Experts, GatedMLP, Linear, MoE, RMSNorm, Rope, Router, SquaredReLU
from moezoo.layers.cache import RecurrentState, TokenBuffer
from moezoo.models import Block, Decoder, Family, Network, ReferenceModel, Source, register_family
from moezoo.models.family import FAMILIES

WIDTH = 32
HEAD = 8
WINDOW = 5
EPS = 0.01
ROPE = dict(rope_type="default", rope_theta=500.0)


class OwnAttention(nn.Module):
    def __init__(self, window=None):
        super().__init__()
        self.window = window
        self.q_proj = Linear(WIDTH, WIDTH)
        self.k_proj = Linear(WIDTH, WIDTH)
        self.v_proj = Linear(WIDTH, WIDTH)
        self.o_proj = Linear(WIDTH, WIDTH, bias=True)

    def new_cache(self):
        return {"keys": TokenBuffer(self.window), "values": TokenBuffer(self.window)}

    @ops.replayable
    def forward(self, x, step, cache):
        q = step.rotation.apply(self.q_proj(x).unflatten(-1, (-1, HEAD)))
        k = step.rotation.apply(self.k_proj(x).unflatten(-1, (-1, HEAD)))
        ops.store(k, cache["keys"], step, step.cache_dtype)
        ops.store(self.v_proj(x).unflatten(-1, (-1, HEAD)), cache["values"], step, step.cache_dtype)
        return self.o_proj(ops.for_each_sequence(self.attend, step, q, cache["keys"], cache["values"]))

    def attend(self, q, k, v):
        age = torch.arange(k.shape[1])[k.shape[1] - len(q) :, None] - torch.arange(k.shape[1])
        scores = (q.transpose(0, 1) @ k.mT * HEAD**-0.5).masked_fill((age < 0) | (age >= (self.window or 1e9)), -1e30)
        return (scores.softmax(-1) @ v).transpose(0, 1).flatten(1)


def running_average(state, value, gate):
    state = gate * value if state is None else state + gate * (value - state)
    return state, state


class OwnRecurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.value = Linear(WIDTH, WIDTH, bias=True)
        self.gate = Linear(WIDTH, WIDTH)
        self.gain = nn.Parameter(torch.ones(WIDTH))
        self.register_buffer("gate_bias", torch.zeros(WIDTH))
        self.most = torch.tensor(0.4, device="cpu")

    def new_cache(self):
        return {"average": RecurrentState(ops.token_by_token(running_average))}

    @ops.replayable
    def forward(self, x, step, cache):
        gates = self.most * (self.gate(x) + self.gate_bias).sigmoid()
        return self.gain * ops.scan(cache["average"], step, self.value(x), gates)


class OwnFeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = Linear(WIDTH, 64)
        self.down = nn.Linear(64, WIDTH)

    def forward(self, x):
        return self.down(self.up(x).tanh())


class HybridBlock(Block):
    """Our attention and a user's recurrence, side by side."""

    def __init__(self):
        super().__init__(Attention(WIDTH, 4, 2, HEAD), GatedMLP(WIDTH, 32), WIDTH, EPS)
        self.mamba = OwnRecurrence()

    def new_cache(self):
        return self.self_attn.new_cache() | self.mamba.new_cache()

    def forward(self, x, step, cache):
        normed = self.input_layernorm(x)
        x = x + self.self_attn(normed, step, cache) + 0.7 * self.mamba(normed, step, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class OwnDecoder(Decoder):
    def leave(self, x):
        return x + x.tanh()


def build_mixed(config):
    blocks = [
        Block(OwnAttention(), GatedMLP(WIDTH, 32), WIDTH, EPS),
        Block(Attention(WIDTH, 4, 2, HEAD), None, WIDTH, EPS),
        Block(OwnAttention(config.own_window), GatedMLP(WIDTH, 32), WIDTH, EPS),
        Block(OwnRecurrence(), OwnFeedForward(), WIDTH, EPS),
        HybridBlock(),
        Block(None, GatedMLP(WIDTH, 32), WIDTH, EPS),
        Block(OwnRecurrence(), GatedMLP(WIDTH, 32), WIDTH, EPS),
    ]
    return Network(OwnDecoder(Embedding(config.vocab_size, WIDTH), blocks, RMSNorm(WIDTH, EPS), Rope(HEAD, ROPE)))


def plain_recurrence(w, x):
    """In closed form: each token's share is its gate, times what the later gates leave of it."""
    gates = 0.4 * (plain.linear(w, "gate", x) + w["gate_bias"]).sigmoid().double()
    left = (1 - gates).cumprod(1)
    return w["gain"] * (left * (gates * plain.linear(w, "value", x) / left).cumsum(1)).float()


def plain_logits(w, ids):
    x = w["model.embed_tokens.weight"][ids]
    for index in range(7):
        layer = under(w, f"model.layers.{index}")
        normed = plain.norm(layer, "input_layernorm", x, EPS) if index != 5 else None
        if index in (3, 6):
            x = x + plain_recurrence(under(layer, "self_attn"), normed)
        elif index != 5:
            x = x + plain.attention(under(layer, "self_attn"), normed, HEAD, window=WINDOW if index == 2 else None)
        if index == 4:
            x = x + 0.7 * plain_recurrence(under(layer, "mamba"), normed)
        normed = plain.norm(layer, "post_attention_layernorm", x, EPS) if index != 1 else None
        if index == 3:
            x = x + plain.linear(layer, "mlp.down", plain.linear(layer, "mlp.up", normed).tanh())
        elif index != 1:
            x = x + plain.mlp(under(layer, "mlp"), normed)
    return plain.linear(w, "lm_head", plain.norm(w, "model.norm", x + x.tanh(), EPS))


def plain_search(w, ids, count, beams=1):
    """The best continuations of one row, the best first. One beam is greedy decoding."""
    totals = torch.zeros(1)
    for _ in range(count):
        scores = totals[:, None] + plain_logits(w, ids)[:, -1].log_softmax(-1)
        totals, best = scores.flatten().topk(beams)
        ids = torch.cat([ids[best // tiny.VOCAB_SIZE], best[:, None] % tiny.VOCAB_SIZE], 1)
    return ids


def write(folder, tensors, **fields):
    common = dict(vocab_size=tiny.VOCAB_SIZE, hidden_size=WIDTH, pad_token_id=0)
    (folder / "config.json").write_text(json.dumps(common | fields))
    return tiny.store(folder, tensors)


def write_mixed(folder, weights):
    register_family(Family("outside_mixed", build_mixed))
    return write(folder, weights, model_type="outside_mixed", num_hidden_layers=7, own_window=WINDOW)


@pytest.fixture(scope="module")
def weights():
    return plain.fill(build_mixed(transformers.PreTrainedConfig(vocab_size=tiny.VOCAB_SIZE, own_window=WINDOW)))


@pytest.fixture(scope="module")
def folder(weights, tmp_path_factory):
    return write_mixed(tmp_path_factory.mktemp("mixed"), weights)


@pytest.fixture(scope="module", params=["native", "torch"])
def model(request, folder):
    return moezoo.from_pretrained(folder, backend=request.param, exact=True)


@pytest.mark.parametrize("sizes", [[100], [3, 17, 1, 60, 2, 17]], ids=["one pass", "pieces"])
def test_passes(model, weights, sizes):
    ids = prompt(2, 100)
    assert_close(in_pieces(model, ids, sizes), plain_logits(weights, ids))


def test_token_by_token_until_the_buffers_have_grown_and_slid(model, weights):
    ids = prompt(1, 80)
    assert_close(in_pieces(model, ids, 1), plain_logits(weights, ids))


@pytest.mark.parametrize("sizes", [[100], [4, 80, 1, 1, 14]], ids=["one pass", "pieces"])
def test_a_left_padded_batch(model, weights, sizes):
    ids, mask = left_padded((93, 100, 15))
    cache = model.new_cache()
    outputs = []
    for piece in ids.split(sizes, 1):
        end = cache.get_seq_length() + piece.shape[1]
        outputs.append(model(piece, attention_mask=mask[:, :end], cache=cache).logits)
    for row, logits, real in zip(ids, torch.cat(outputs, 1), mask.bool(), strict=True):
        assert_close(logits[real], plain_logits(weights, row[None, real])[0])


@pytest.mark.parametrize("chunk", [None, 4])
@pytest.mark.parametrize("lengths", [(9,), (11, 14, 3)], ids=["one row", "padded"])
def test_generate(model, weights, lengths, chunk):
    ids, mask = left_padded(lengths)
    options = dict(max_new_tokens=8, prefill_chunk_size=chunk, return_dict_in_generate=True, output_logits=True)
    out = model.generate(ids, attention_mask=mask, **options)
    logits = torch.stack(out.logits, 1)
    assert torch.equal(out.sequences, torch.cat([ids, logits.argmax(-1)], 1))
    for row, length in enumerate(lengths):
        expected = plain_logits(weights, out.sequences[None, row, -length - 8 : -1])
        assert_close(logits[row], expected[0, -8:])


def test_requests_share_each_pass_and_the_marked_blocks_are_replayed(model, weights):
    tokens = []
    engine = moezoo.Engine(model)
    prompts = [prompt(1, length) for length in (4, 9)]
    requests = [engine.add(ids, max_new_tokens=8) for ids in prompts]
    with model.model.layers[3].register_forward_hook(lambda _, __, out: tokens.append(out.shape[1])):
        while engine.busy:
            engine.step()
        replayed = {index for capture in getattr(model.replayer, "idle", ()) for index in capture.key[0][:3]}
    assert tokens == [13] + [2] * 7
    expected = [plain_search(weights, ids, 8)[0, -8:].tolist() for ids in prompts]
    assert [request.tokens for request in requests] == expected
    assert replayed - {"x"} == ({0, 1, 2, 5, 6} if model.model.kernels else set())


def test_a_pass_of_nothing_but_padding_leaves_no_trace(model, weights):
    ids, mask = prompt(1, 6), torch.tensor([[0, 0, 1, 1, 1, 1]])
    cache = model(ids[:, :2], mask[:, :2]).cache
    assert_close(model(ids[:, 2:], mask, cache=cache).logits, plain_logits(weights, ids[:, 2:]))


def test_packed_documents_do_not_see_each_other(model, weights):
    ids = prompt(1, 7)
    expected = torch.cat([plain_logits(weights, document) for document in ids.split([3, 4], 1)], 1)
    assert_close(model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]])).logits, expected)


def test_beams(model, weights):
    ids, mask = left_padded((9, 6))
    out = model.generate(ids, attention_mask=mask, max_new_tokens=6, num_beams=3, num_return_sequences=3)
    assert torch.equal(out[:3], plain_search(weights, ids[:1], 6, beams=3))
    assert torch.equal(out[3:, 3:], plain_search(weights, ids[1:, 3:], 6, beams=3))


@pytest.mark.parametrize("drafter", ["assistant", "lookup"])
def test_rejected_drafts_are_rolled_back(model, weights, tmp_path, drafter):
    ids = torch.arange(1, tiny.VOCAB_SIZE)[None]  # the lookup then always finds a match
    options = dict(prompt_lookup_num_tokens=4)
    if drafter == "assistant":
        head = weights["lm_head.weight"] + 0.1 * plain.random("noise", tiny.VOCAB_SIZE, WIDTH)
        other = write_mixed(tmp_path, weights | {"lm_head.weight": head})
        options = dict(assistant_model=moezoo.from_pretrained(other, exact=True))
        ids = prompt(1, 70)
    options |= dict(max_new_tokens=12, return_dict_in_generate=True, output_logits=True)
    out = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
    expected = plain_logits(weights, out.sequences[:, :-1])[:, -12:]
    assert_close(torch.stack(out.logits, 1), expected)
    assert torch.equal(out.sequences, torch.cat([ids, expected.argmax(-1)], 1))
    assert out.draft_acceptance < 1
    assert out.draft_acceptance > 0 or drafter == "lookup"


def test_crop(model, weights):
    ids = prompt(2, 30)
    cache = model(ids[:, :12]).cache
    cache.activate_past_recording()
    model(ids[:, 12:15], cache=cache)
    model(prompt(2, 80, seed=1), cache=cache)
    cache.crop(-81)
    assert cache.get_seq_length() == 14
    model(ids[:, 14:20], cache=cache)
    cache.crop(-2)
    assert_close(model(ids[:, 18:], cache=cache).logits, plain_logits(weights, ids)[:, 18:])


def test_reorder_cache(model, weights):
    ids = prompt(2, 12)
    rows = torch.tensor([1, 0, 1])
    cache = model(ids[:, :11]).cache
    cache.reorder_cache(rows)
    assert_close(model(ids[rows, 11:], cache=cache).logits, plain_logits(weights, ids[rows])[:, 11:])


@torch.no_grad()  # tensors inside a graph cannot be deep-copied
def test_a_copied_cache_goes_its_own_way(model, weights):
    ids = prompt(1, 16)
    other = torch.cat([ids[:, :12], prompt(1, 4, seed=1)], 1)
    cache = model(ids[:, :11]).cache
    model(ids[:, 11:12], cache=cache)
    twin = copy.deepcopy(cache)
    for token in range(12, 16):
        for sequence, own in [(ids, cache), (other, twin)]:
            logits = model(sequence[:, token, None], cache=own).logits
            assert_close(logits[:, 0], plain_logits(weights, sequence)[:, token])


@pytest.mark.parametrize(("exact", "dtype"), [(True, torch.float32), (False, torch.float16)])
def test_a_mixer_is_told_the_dtype_of_the_cache(folder, weights, exact, dtype):
    model = moezoo.from_pretrained(folder, exact=exact)
    ids = prompt(1, 22)
    assert_close(in_pieces(model, ids, [20, 1, 1]), plain_logits(weights, ids), 0.02)
    seen = []
    model.model.layers[0].self_attn.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[1].cache_dtype))
    model(ids)
    assert seen == [dtype]


def test_quantising_saving_and_verifying(folder, weights, tmp_path):
    model = moezoo.from_pretrained(folder, quantize="int8", exact=True)
    ids = prompt(1, 12)
    logits = model(ids).logits
    assert 1e-3 < (logits - plain_logits(weights, ids)).abs().max() < 0.3
    model.save_pretrained(tmp_path)
    assert_close(moezoo.from_pretrained(tmp_path, exact=True)(ids).logits, logits)
    assert moezoo.verify(model, tokens=12).ok


class RenamedConfig(transformers.PreTrainedConfig):
    model_type = "outside_renamed"
    chosen = 2


def build_renamed(config):
    block = Block(Attention(WIDTH, 4, 4, HEAD), MoE(Router(WIDTH, 4, config.chosen), Experts(4, WIDTH, 32)), WIDTH, EPS)
    return Network(Decoder(Embedding(config.vocab_size, WIDTH), [block], RMSNorm(WIDTH, EPS), None), tied=True)


def renamed_sources(config):
    return [
        Source("mlp.router", "mlp.former_gate", saved=False),
        Source(ours="layers.{layer}.mlp.router", theirs="routers.{layer}"),
        Source("mlp.experts", "mlp.experts.{expert}"),
        Source("q_proj", "qk", (WIDTH, WIDTH), 0, False, True),
        Source(ours="k_proj", theirs="qk", shares=(WIDTH, WIDTH), share=1, transposed=False, saved=True),
        Source("input_layernorm", "norms", shares=(1, 1), share=0),
        Source("post_attention_layernorm", "norms", shares=(1, 1), share=1),
        Source("o_proj", "out", transposed=True),
    ]


def renamed_tensors(w):
    layer = under(w, "model.layers.0")
    norms = [layer["input_layernorm.weight"], layer["post_attention_layernorm.weight"]]
    stored = {
        "embed_tokens": w["model.embed_tokens.weight"],
        "norm": w["model.norm.weight"],
        "routers.0": layer["mlp.router.weight"],
        "layers.0.norms": torch.stack(norms, 1).flatten(),
        "layers.0.self_attn.qk": torch.cat([layer["self_attn.q_proj.weight"], layer["self_attn.k_proj.weight"]]),
        "layers.0.self_attn.v_proj": layer["self_attn.v_proj.weight"],
        "layers.0.self_attn.out": layer["self_attn.o_proj.weight"].T,
    }
    for name in ("gate_proj", "up_proj", "down_proj"):
        for expert, matrix in enumerate(layer[f"mlp.experts.{name}.weight"]):
            stored[f"layers.0.mlp.experts.{expert}.{name}"] = matrix.clone()
    return {f"text.{name}.weight": tensor for name, tensor in stored.items()} | {"audio.gain": torch.rand(3)}


@pytest.mark.parametrize("style", ["positions", "keywords"])
def test_every_field_of_family_and_source(tmp_path, style):
    fields = dict(
        model_type="outside_renamed",
        build=build_renamed,
        sources=renamed_sources,
        prefix="text.",
        skipped=(("the audio tower", "audio."),),
        draft=None,
        refused_input=lambda config: {"audio": (250, 251)},
        translate_config=lambda found: found | dict(model_type="outside_renamed") if "renamed" in found else None,
        config_class=RenamedConfig,
    )
    if style == "positions":
        register_family(Family(*fields.values()))
    else:
        register_family(family=Family(**fields))
    w = plain.fill(build_renamed(RenamedConfig(vocab_size=tiny.VOCAB_SIZE)))
    w["model.embed_tokens.weight"] = w["lm_head.weight"]
    stored = renamed_tensors(w)
    model = moezoo.from_pretrained(write(tmp_path, stored, renamed=True, num_hidden_layers=1), exact=True)

    ids = prompt(1, 9)
    layer = under(w, "model.layers.0")
    x = w["lm_head.weight"][ids]
    normed = plain.norm(layer, "input_layernorm", x, EPS)
    x = x + plain.attention(under(layer, "self_attn"), normed, HEAD, rotary=False)
    x = x + plain.moe(under(layer, "mlp"), plain.norm(layer, "post_attention_layernorm", x, EPS), 2)
    assert_close(model(ids).logits, plain.linear(w, "lm_head", plain.norm(w, "model.norm", x, EPS)))
    assert isinstance(model.config, RenamedConfig)
    with pytest.raises(ValueError):
        model.generate(torch.tensor([[9, 250, 251]]), max_new_tokens=1)
    model.save_pretrained(tmp_path / "saved")
    assert_close(tiny.read(tmp_path / "saved"), stored, 0)


@pytest.mark.parametrize("reference", [StockReference, Reference])
def test_blocks_with_only_a_mixer_or_only_an_mlp_are_verified(tmp_path, monkeypatch, reference):
    """Nemotron-H calls either part `mixer`, and either norm `norm`. Its experts have no gate."""

    def build(c):
        experts = Experts(4, WIDTH, 32, activation=SquaredReLU(), gated=False)
        router = Router(WIDTH, 4, 2, sigmoid=True, selection_bias=True)
        mlp = MoE(router, experts, MLP(WIDTH, 64, activation=SquaredReLU()))
        blocks = [Block(Attention(WIDTH, 4, 2, HEAD), None, WIDTH, EPS), Block(None, mlp, WIDTH, EPS)]
        return Network(Decoder(Embedding(c.vocab_size, WIDTH), blocks, RMSNorm(WIDTH, EPS), None))

    names = {
        "embed_tokens": "embeddings",
        "model.norm": "model.norm_f",
        "0.input_layernorm": "0.norm",
        "0.self_attn": "0.mixer",
        "1.post_attention_layernorm": "1.norm",
        "1.mlp": "1.mixer",
    }
    declared = ReferenceModel(lambda c: [(theirs, ours) for ours, theirs in names.items()])
    sources = [Source(*pair) for pair in names.items()] + [
        Source("mlp.router", "mixer.gate"),
        Source("mlp.router.selection_bias", "mixer.gate.e_score_correction_bias"),
        Source("mlp.experts", "mixer.experts.{expert}"),
    ]
    monkeypatch.setattr("moezoo.harness.verification.make_reference", reference)
    family = Family("nemotron_h", build, lambda c: sources, "backbone.", reference=declared)
    monkeypatch.setitem(FAMILIES, "nemotron_h", family)
    config = transformers.NemotronHConfig(
        vocab_size=tiny.VOCAB_SIZE,
        hidden_size=WIDTH,
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=64,
        n_routed_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=HEAD,
        layer_norm_epsilon=EPS,
        hybrid_override_pattern="*E",
        initializer_range=0.3,
    )
    transformers.NemotronHForCausalLM(config).save_pretrained(tmp_path)
    model = moezoo.from_pretrained(tmp_path)
    report = moezoo.verify(model, tokens=12)
    assert report.ok, report
    assert any(check.kind == "loader" for check in report.checks) == (reference is StockReference), report.notes
    for part in ("model.layers.1.mlp.experts", "model.layers.0.self_attn"):
        list(model.get_submodule(part).children())[-1].weight.data *= 1.05
        assert moezoo.verify(model, tokens=12).first_divergence == part


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_a_mixers_mistakes_are_named(checkpoint, backend):
    model = moezoo.from_pretrained(checkpoint("granitemoe"), backend=backend)
    mistakes = {
        "call ops.store": lambda x, step, cache: ops.attention(x[:, :, None], *cache.values(), step, 1.0),
        "head, width": lambda x, step, cache: ops.store(x, cache["keys"], step, step.cache_dtype),
    }
    for message, forward in mistakes.items():
        model.model.layers[0].self_attn.forward = forward
        with pytest.raises(ValueError, match=message):
            model(prompt())


def test_a_whole_number_stays_a_float_where_the_config_class_wants_one(tmp_path):
    seen = []
    register_family(Family("olmoe", lambda config: seen.append(config.clip_qkv) or config.typo))
    transformers.OlmoeConfig(clip_qkv=2.0).save_pretrained(tmp_path)
    tiny.store(tmp_path, dict(unused=torch.zeros(1)))
    try:
        with pytest.raises(moezoo.CheckpointError, match="`build` of olmoe.*typo"):
            moezoo.from_pretrained(tmp_path)
    finally:
        del moezoo.models.family.FAMILIES["olmoe"]
    assert repr(seen[0]) == "2.0"
