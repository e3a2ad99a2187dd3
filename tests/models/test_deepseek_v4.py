"""What is DeepSeek-V4's own: its published form, its compressed cache, hash routing and its draft layer."""

import copy
import json

import gguf_files
import llama_cpp_tools
import numpy as np
import pytest
import tiny
import torch
import transformers
from adapters import adapt
from generating import assert_same, run
from helpers import EXACT_BACKENDS, ROOT, assert_close, decode, in_pieces, left_padded, load, load_stock, prompt, stock
from launching import run_ranks

import moezoo
from moezoo.engine.replay.capture import Capture
from moezoo.engine.sizes import Sizes
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage

FAMILY = "deepseek_v4"
RATES = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
TABLE = "layers.0.ffn.gate.tid2eid"
every_backend = pytest.mark.parametrize("backend", EXACT_BACKENDS)


@pytest.fixture
def folder(checkpoint):
    return checkpoint(FAMILY)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A checkpoint in the published form, and one of floats with the same values."""
    floats = tiny.deepseek_v4(tmp_path_factory.mktemp("floats"), mtp=True, compress_rates=RATES)
    folder = tiny.publish_deepseek_v4(floats, tmp_path_factory.mktemp("published") / "model")
    tensors, values = tiny.read(folder), tiny.read(floats)
    for name in [name for name in tensors if ".attn.w" in name or ".shared_experts." in name or "_proj." in name]:
        if "weights_proj" in name:
            continue
        grid = [-(-size // 32) for size in tensors[name].shape]
        scales = torch.randint(-9, -5, grid, generator=torch.Generator().manual_seed(len(name))).float().exp2()
        spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[
            : len(tensors[name]), : tensors[name].shape[1]
        ]
        tensors[name] = (tensors[name] / spread).to(torch.float8_e4m3fn)
        tensors[name.removesuffix("weight") + "scale"] = scales.to(torch.float8_e8m0fnu)
        values[name] = tensors[name].float() * spread
    settings = dict(quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[32, 32])
    return tiny.store(folder, tensors, settings), tiny.store(floats, values)


def test_the_published_form_stays_packed_and_survives_a_save(published, tmp_path):
    folder, floats = published
    assert "layer_types" not in json.loads((folder / "config.json").read_text())
    model, ids = load(folder, mtp=True), prompt(1, 140)
    block = model.model.layers[1]
    assert (block.mlp.experts.up_proj.format, block.self_attn.o_a_proj.format) == ("mxfp4", "fp8")
    expected = stock(floats)(ids).logits
    assert_close(in_pieces(model, ids, [126, 1, 1, 1, 11]), expected)
    assert torch.equal(model.mtp.h_proj.dequantize(), tiny.read(floats)["mtp.0.h_proj.weight"])
    load(folder).save_pretrained(tmp_path)
    assert_close(load(tmp_path, mtp=True)(ids).logits, expected)


def test_the_published_form_decodes_in_one_native_call_with_an_int8_cache(published, monkeypatch):
    played, play = [], Capture.play
    monkeypatch.setattr(Capture, "play", lambda self, *args: played.append(self) or play(self, *args))
    ids = prompt(1, 24)
    replayed = decode(moezoo.from_pretrained(published[0], cache_dtype="int8"), ids)
    assert len(played) >= 20 and all(capture.is_native and len(capture.notes.calls) == 1 for capture in played)
    assert torch.equal(replayed, decode(moezoo.from_pretrained(published[0], cache_dtype="int8", replay=False), ids))


def test_it_opens_however_transformers_has_saved_it(folder, tmp_path):
    loaded = load_stock(folder)
    built = transformers.AutoModelForCausalLM.from_config(loaded.config)
    built.load_state_dict(loaded.state_dict())
    expected, spellings = loaded(prompt()).logits, set()
    for number, (model, as_published) in enumerate([(built, True), (loaded, True), (loaded, False)]):
        model.save_pretrained(saved := tmp_path / str(number), save_original_format=as_published)
        spellings |= tiny.read(saved).keys()
        assert_close(load(saved)(prompt()).logits, expected)
    assert {"model.layers.1.attn.norm.weight", "model.layers.1.self_attn.kv_norm.weight"} <= spellings


@every_backend
def test_runs_are_counted_from_each_rows_first_token(folder, backend):
    ids, mask = left_padded((37, 40, 22, 2))
    model = load(folder, backend)
    cache = model.new_cache()
    pieces = [model(ids[:, a:b], mask[:, :b], cache=cache).logits for a, b in [(0, 21), (21, 22), (22, 39), (39, 40)]]
    for row, logits, real in zip(ids, torch.cat(pieces, 1), mask.bool(), strict=True):
        assert_close(logits[real], stock(folder)(row[None, real]).logits[0])


@torch.no_grad()
def test_the_cache_holds_one_entry_for_each_run(folder):
    model, sizes = load(folder), []
    cache = model.new_cache()
    for _ in range(2):
        for piece in prompt(1, 512).split(256, 1):
            model(piece, cache=cache, logits_to_keep=1)
        sizes.append(cache.nbytes)
    per_token = 4 * (2 * (32 + 16) / 4 + 32 / 8)  # two layers of entries and index keys at 4, and one of entries at 8
    assert 0 < sizes[1] - sizes[0] <= 1.5 * 512 * per_token
    reckoned = Sizes(model)
    assert reckoned.per_slot == per_token and sizes[1] <= reckoned.of(1024)


@every_backend
@torch.no_grad()
def test_a_crop_forgets_the_entries_of_the_tokens_that_it_removes(folder, backend):
    model, ids = load(folder, backend), prompt(1, 36)
    cache = model.new_cache()
    logits = [model(ids[:, :21], cache=cache).logits]
    cache.activate_past_recording()
    for start in range(21, 36, 3):
        guesses = torch.cat([ids[:, start : start + 3], prompt(1, 7, seed=start)], 1)
        logits.append(model(guesses, cache=cache).logits[:, :3])
        cache.crop(-7)
    assert_close(torch.cat(logits, 1), stock(folder)(ids).logits)


@every_backend
@torch.no_grad()
def test_an_entry_beyond_float16_widens_its_row(folder, backend):
    model, ids = load(folder, backend, cache_dtype="float16"), prompt(1, 18)
    model.model.layers[2].self_attn.compressor.kv_norm.weight.mul_(1e5)
    cache = model.new_cache()
    logits = torch.cat([model(token, cache=cache).logits for token in ids.split(1, 1)], 1)
    types = {name: state.rows[0].data.dtype for name, state in cache.layers[2].items()}
    assert logits.isfinite().all() and (types["keys"], types["entries"]) == (torch.float16, torch.float32)


@pytest.mark.extended
@every_backend
def test_gradients_reach_an_earlier_pass_through_the_entries(folder, backend):
    """The last token's window does not reach the first pass."""
    ids, gradients = prompt(2, 26), []
    for model in (load_stock(folder), load(folder, backend)):
        model.requires_grad_(False)
        weight = model.model.layers[3].self_attn.compressor.gate_proj.weight.requires_grad_()
        logits = in_pieces(model, ids, [3, 11, 12]) if gradients else model(ids).logits
        gradients += torch.autograd.grad(logits[:, -1].square().mean(), weight)
    assert gradients[0].abs().max() > 1e-4
    assert_close(gradients[1], gradients[0], 1e-6)


def test_attention_maps_have_the_weights_of_the_window(folder):
    ids = prompt(2, 19)
    theirs = load_stock(folder, attn_implementation="eager")(ids, output_attentions=True).attentions
    assert_close(load(folder)(ids, output_attentions=True).attentions, [layer[..., :19] for layer in theirs])


def test_embeddings_are_refused_since_hash_routing_needs_ids(folder):
    model = load(folder)
    with pytest.raises(ValueError, match="pass input_ids, not inputs_embeds"):
        model(inputs_embeds=model.model.embed_tokens(prompt(1, 4)))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda table: table + 1, "tid2eid holds the id 8, which is outside 0 to 7"),
        (lambda table: table - 1, "tid2eid holds the id -1"),
        (lambda table: table.float(), "tid2eid has type torch.float32"),
        (lambda table: table[1:], r"tid2eid .* has shape \[255, 3\]"),
    ],
)
def test_a_faulty_table_is_refused_as_it_is_read(own_checkpoint, tmp_path, spoil, message):
    folder = own_checkpoint(FAMILY)
    tensors = tiny.read(folder)
    tiny.store(folder, tensors | {TABLE: spoil(tensors[TABLE])})
    for read in (load, lambda source: convert(source, tmp_path / "out", Storage())):
        with pytest.raises(moezoo.CheckpointError, match=message):
            read(folder)


@every_backend
def test_a_table_may_repeat_an_expert_and_an_edit_of_it_is_checked(folder, backend):
    ours, theirs, ids = load(folder, backend), load_stock(folder), prompt(1, 8)
    table = ours.model.layers[0].mlp.router.expert_ids
    for own in (table, theirs.model.layers[0].mlp.gate.tid2eid):
        own[:, 1] = own[:, 0]
    for logits in (ours(ids).logits, decode(ours, ids)):
        assert_close(logits, theirs(ids).logits)
    for table[ids[0, 5], 2] in (8, -1):
        with pytest.raises(ValueError, match="expert id"):
            decode(ours, ids)


def test_whole_numbers_in_a_gguf_file_are_for_the_table_alone(tmp_path):
    keys, tensors = gguf_files.read(llama_cpp_tools.stored(FAMILY, tmp_path))
    for name, dtype in [("ffn_gate_tid2eid", np.float32), ("attn_sinks", np.int32), ("attn_kv", np.int32)]:
        changed = {f"blk.0.{name}.weight": tensors[f"blk.0.{name}.weight"].astype(dtype)}
        with pytest.raises(moezoo.CheckpointError, match=f"blk.0.{name}.weight .*has type"):
            load(gguf_files.write(tmp_path / f"{name}.gguf", keys, tensors | changed))


def test_a_draft_layer_in_a_gguf_file_is_skipped(tmp_path):
    keys, tensors = gguf_files.read(llama_cpp_tools.stored(FAMILY, tmp_path))
    layers, kinds = keys["deepseek4.block_count"]
    keys |= {"deepseek4.block_count": (layers + 1, kinds), "deepseek4.nextn_predict_layers": (1, kinds)}
    tensors[f"blk.{layers}.nextn.eh_proj.weight"] = np.zeros((32, 64), np.float32)
    path = gguf_files.write(tmp_path / "with_draft.gguf", keys, tensors)
    assert len(load(path).model.layers) == layers
    with pytest.raises(moezoo.CheckpointError, match="has no draft"):
        load(path, mtp=True)


def test_a_ratio_that_names_no_layer_type_is_refused(own_checkpoint):
    with pytest.raises(moezoo.CheckpointError, match="compress_ratios must list 0, 4 or 128"):
        load(tiny.edit_config(own_checkpoint(FAMILY), layer_types=None, compress_ratios=[0, 4, 8, 4]))


def test_the_grouped_projection_takes_lora(folder):
    ids = prompt(1, 12)
    adapted = adapt(load(folder), ["o_a_proj"])
    decoded, trained = decode(adapted, ids), adapted.train()(ids).logits
    expected = adapted.eval().merge_and_unload()(ids).logits
    assert (expected - stock(folder)(ids).logits).abs().max() > 0.05
    assert_close(decoded, expected)
    assert_close(trained, expected)


@torch.no_grad()
def test_the_draft_layer_is_a_sliding_block_between_two_projections_and_a_head(checkpoint, tmp_path):
    """transformers has no draft layer, so a model of one block stands in for all that follows the projections."""
    folder, ids = checkpoint(FAMILY, mtp=True), prompt(1, 21)
    tensors, theirs = tiny.read(folder), load_stock(folder)
    own = {name.removeprefix("mtp.0."): tensor for name, tensor in tensors.items() if name.startswith("mtp.")}
    config = copy.deepcopy(theirs.config)
    vars(config).update(num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["moe"])
    config.save_pretrained(tmp_path)
    renamed = {name if name.startswith(("norm.", "hc_head")) else f"layers.0.{name}": own[name] for name in own}
    outer = {name: tensors[name] for name in ("embed.weight", "head.weight")}
    alone = transformers.AutoModelForCausalLM.from_pretrained(tiny.store(tmp_path, renamed | outer))

    def projected(x, letter):
        normed = torch.nn.functional.rms_norm(x, [64], own[f"{letter}norm.weight"], config.rms_norm_eps)
        return normed @ own[f"{letter}_proj.weight"].T

    residuals = []
    theirs.model.layers[-1].register_forward_hook(lambda *call: residuals.append(call[-1]))
    theirs(ids[:, :-1])
    streams = projected(residuals[0], "h") + projected(theirs.model.embed_tokens(ids[:, 1:]), "e")[:, :, None]
    alone.model.layers[0].register_forward_pre_hook(lambda *_: (streams,))

    model = load(folder, mtp=True)
    state = model.mtp.state_among(model(ids[:, :-1], output_hidden_states=-1).hidden_states)
    step = model.model.new_step(torch.arange(1, 21)[None])
    state = model.mtp(state, model.model.embed_tokens(ids[:, 1:]), step)
    assert_close(model.lm_head(model.mtp.head_input(state)), alone(ids[:, 1:]).logits)


@pytest.mark.extended
def test_an_engine_drafts_for_several_sequences(checkpoint):
    model = load(checkpoint(FAMILY, mtp=True), mtp=True)
    engine = moezoo.Engine(model, cache_memory=0.1)
    prompts = [prompt(1, length, seed=length) for length in (21, 9)]
    for turn in range(2):
        requests = [engine.add(ids[0].tolist(), max_new_tokens=7, use_mtp=True) for ids in prompts]
        while not all(request.done for request in requests):
            engine.step()
        for ids, request in zip(prompts, requests, strict=True):
            assert request.tokens == run(model, ids, max_new_tokens=7).sequences[0, -7:].tolist()
            assert not turn or request.cached_tokens >= ids.shape[1] - 2
    assert_same(run(model, prompts[0], use_mtp=True, output_hidden_states=True), run(model, prompts[0]))


@pytest.mark.extended
def test_ranks_hold_whole_groups_of_heads(checkpoint, published, tmp_path):
    uneven = checkpoint(FAMILY, num_attention_heads=6, o_groups=3, mtp=True)
    jobs = [(uneven, dict(mtp=True, gpu_experts=3)), (published[0], {}), (uneven, dict(quantize="int8"))]
    listed = json.dumps([(str(folder), options) for folder, options in jobs])
    for status, errors in run_ranks(2, ROOT / "tests/support/rank_worker.py", listed, tmp_path):
        assert status == 0, errors[-3000:]
    for (folder, options), *ranks in zip(jobs, *(torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1)), strict=True):
        alone, name = load(folder, **options), "model.layers.1.self_attn.o_a_proj.weight"
        assert sum(rank["bytes"][name] for rank in ranks) == alone.state_dict()[name].nbytes
        for rank in ranks:
            assert_close(rank["logits"], alone(prompt(2, 20)).logits)


@pytest.mark.extended
def test_the_published_form_verifies_and_converts(published, tmp_path):
    folder, floats = published
    convert(folder, tmp_path / "int4", Storage("int4"))
    for subject in (folder, tmp_path / "int4"):
        report = moezoo.verify(subject, floats, input_ids=prompt(1, 140))
        assert report.ok and report.reference.startswith("transformers"), report


@pytest.mark.extended
@pytest.mark.parametrize(
    ("tensor", "part"),
    [
        ("model.layers.1.self_attn.indexer.compressor.position_bias", "model.layers.1.self_attn.indexer"),
        ("model.layers.2.self_attn.compressor.position_bias", "model.layers.2.self_attn"),
        ("model.layers.0.mlp.router.expert_ids", "model.layers.0.mlp.router"),
        ("model.hc_head.base", "model.norm"),
    ],
)
def test_verify_finds_a_fault_in_each_new_part(folder, tensor, part):
    model = load(folder)
    model.state_dict()[tensor].copy_(model.state_dict()[tensor].flip(0))
    report = moezoo.verify(model, input_ids=prompt(1, 30))
    assert {check.part for check in report.checks if not check.ok} == {part}
