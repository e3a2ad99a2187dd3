"""What every family must do. Other files go deeper, and leave most families to the extended run."""

import json
import os
import re
from pathlib import Path

import llama_cpp_tools
import pytest
import tiny
import torch
import transformers
from adapters import adapt
from generating import assert_same, run
from helpers import EXACT_BACKENDS, OTHERS, assert_close, decode, in_pieces, load, load_stock, prompt, quick_for, stock
from quantized import quantized_pair

import moezoo
from moezoo.engine.replay.capture import Capture
from moezoo.harness.reference import auto_class
from moezoo.loaders.config import parse_config
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage
from moezoo.loaders.summary import summarize

pytestmark = pytest.mark.every_family
every_family = pytest.mark.parametrize("family", OTHERS)  # the core families do all this in the other files


@every_family
def test_logits_equal_transformers_in_one_pass_in_pieces_and_token_by_token(checkpoint, family):
    ids = prompt(2, 40)
    expected = stock(checkpoint(family))(ids).logits
    for backend in EXACT_BACKENDS:
        model = load(checkpoint(family), backend)
        for sizes in ([40], [5, 18, 17], [30, *[1] * 10]):
            assert_close(in_pieces(model, ids, sizes), expected)


@every_family
def test_the_converters_gguf_file_gives_the_same_logits(family, tmp_path):
    folder = llama_cpp_tools.small_checkpoint(family, tmp_path / "source")
    model = moezoo.from_pretrained(llama_cpp_tools.stored(family, tmp_path), exact=True)
    assert_close(in_pieces(model, prompt(2, 24), [19, 4, 1]), load_stock(folder)(prompt(2, 24)).logits)


@every_family
def test_a_decode_step_is_one_native_call(checkpoint, family, monkeypatch):
    played, play = [], Capture.play
    monkeypatch.setattr(Capture, "play", lambda self, *args: played.append(self) or play(self, *args))
    ids = prompt(1, 24)
    replayed = decode(moezoo.from_pretrained(checkpoint(family), quantize="int4"), ids)
    assert len(played) >= 20 and all(capture.is_native and len(capture.notes.calls) == 1 for capture in played)
    assert torch.equal(replayed, decode(moezoo.from_pretrained(checkpoint(family), quantize="int4", replay=False), ids))


@pytest.mark.parametrize("source", quick_for("fp8-ragged", among=["fp8-ragged", "fp8-128", "gptq", "compressed-int4"]))
@every_family
def test_a_quantised_checkpoint_equals_its_twin_in_floats(checkpoint, family, source, tmp_path):
    matrices = re.compile(r"(?<!vision_tower\.)layers\.\d.*(_proj(_qkvz?|_z)?|\.w\d|shared_mlp\.\w+)\.weight$")
    folder, twin = quantized_pair(source, checkpoint(family), tmp_path, matrices)
    model = load(folder)
    assert any(getattr(module, "format", "float32") != "float32" for module in model.modules())
    assert_close(in_pieces(model, prompt(1, 12), [11, 1]), load(twin)(prompt(1, 12)).logits)


@every_family
def test_an_engine_batches_and_reuses_prefixes(checkpoint, family):
    model = load(checkpoint(family))
    engine = moezoo.Engine(model, cache_memory=0.1)
    prompts = [prompt(1, length, seed=length)[0].tolist() for length in (21, 9, 30)]
    for turn in range(2):
        requests = [engine.add(ids, max_new_tokens=5) for ids in prompts]
        while not all(request.done for request in requests):
            engine.step()
        for ids, request in zip(prompts, requests, strict=True):
            assert request.tokens == run(model, torch.tensor([ids]), max_new_tokens=5).sequences[0, len(ids) :].tolist()
            assert not turn or request.cached_tokens >= len(ids) - 3
        prompts = [[*ids, *request.tokens, 17] for ids, request in zip(prompts, requests, strict=True)]


@every_family
def test_it_converts_saves_and_verifies(checkpoint, family, tmp_path):
    folder = checkpoint(family)
    load(folder).save_pretrained(tmp_path / "saved")
    assert_close(load_stock(tmp_path / "saved").state_dict(), stock(folder).state_dict(), 0)
    convert(folder, tmp_path / "int8", Storage("int8"))
    report = moezoo.verify(tmp_path / "int8", folder, input_ids=prompt(1, 20))
    assert report.ok and report.reference.startswith("transformers"), report
    assert sum(check.kind == "loader" for check in report.checks) > 10, report.notes


@every_family
def test_an_adapter_gives_the_same_logits_in_transformers_and_merged(checkpoint, family, tmp_path):
    import peft

    folder, ids = checkpoint(family), prompt(1, 12)
    model = load(folder)
    names = {
        name.rpartition(".")[2] for name, module in model.model.named_modules() if isinstance(module, torch.nn.Linear)
    }
    # PEFT refuses Mamba's out_proj. In transformers `fn` is no layer, and PEFT's LoRA does not fit o_a_proj's groups.
    ours = adapt(model, sorted(names - {"out_proj", "fn", "o_a_proj"}))
    ours.save_pretrained(tmp_path)
    expected = peft.PeftModel.from_pretrained(load_stock(folder), tmp_path, strict_adapter_check="error")(ids).logits
    assert (expected - stock(folder)(ids).logits).abs().max() > 0.05
    assert_close(decode(ours, ids), expected, 3e-4)
    assert_close(load(tmp_path).merge_and_unload()(ids).logits, expected, 3e-4)


@pytest.mark.parametrize(
    "family", ["qwen3_next", "qwen3_5_moe", "deepseek_v3", "deepseek_v32", "deepseek_v4", "nemotron_h"]
)
def test_the_draft_layer_changes_no_token_and_survives_a_save(checkpoint, family, tmp_path):
    folder = checkpoint(family, mtp=True)
    model = load(folder, mtp=True)
    assert_same(run(model, prompt(1, 20), use_mtp=True), run(model, prompt(1, 20)))
    convert(folder, tmp_path / "converted", Storage())
    for number, source in enumerate((folder, tmp_path / "converted")):
        load(source).save_pretrained(tmp_path / str(number))
        assert_close(load(tmp_path / str(number), mtp=True).mtp.state_dict(), model.mtp.state_dict(), 0)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "kimi_k25"])
def test_a_text_model_refuses_images(own_checkpoint, family):
    model = load(tiny.edit_config(own_checkpoint(family), image_token_id=250))
    with pytest.raises(ValueError, match="pixel_values was given"):
        model(prompt(1, 4), pixel_values=torch.zeros(1, 3))
    with pytest.raises(ValueError, match="image placeholders"):
        model.generate(torch.tensor([[9, *model.refused_input["image"], 9]]), max_new_tokens=1)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
def test_the_text_model_opens_when_transformers_has_saved_it_alone(checkpoint, family, tmp_path):
    whole = stock(checkpoint(family))
    alone = transformers.AutoModelForCausalLM.from_config(whole.config.text_config)
    alone.model.load_state_dict(whole.model.language_model.state_dict())
    alone.lm_head.load_state_dict(whole.lm_head.state_dict())
    alone.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(prompt()).logits, whole(prompt()).logits)


def test_kimi_k2_opens_under_its_own_model_type(own_checkpoint, checkpoint, tmp_path):
    code = dict(AutoConfig="configuration_deepseek.DeepseekV3Config")
    model = load(tiny.edit_config(own_checkpoint("deepseek_v3"), model_type="kimi_k2", auto_map=code))
    model.save_pretrained(tmp_path)
    assert_close(load(tmp_path)(prompt()).logits, stock(checkpoint("deepseek_v3"))(prompt()).logits)
    report = moezoo.verify(model, input_ids=prompt(1, 12))
    assert report.ok and report.reference.startswith("transformers"), report


@pytest.mark.parametrize(
    ("family", "field", "value"),
    [
        ("qwen3_next", "attn_output_gate", False),
        ("gemma4", "hidden_size_per_layer_input", 8),
        ("gemma4", "num_kv_shared_layers", 2),
        ("gemma4", "enable_moe_block", False),
        ("gemma4", "hidden_activation", "gelu"),
        ("gemma4", "use_bidirectional_attention", "all"),
        ("gemma4", "per_layer_config", {"1": {"intermediate_size": 32}}),
        ("deepseek_v3", "topk_method", "greedy"),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "q_lora_rank", None),
        ("deepseek_v32", "mlp_bias", True),
        ("deepseek_v4", "scoring_func", "sigmoid"),
        ("deepseek_v4", "norm_topk_prob", False),
        ("deepseek_v4", "n_shared_experts", 2),
        ("deepseek_v4", "num_key_value_heads", 2),
        ("deepseek_v4", "o_groups", 3),
        ("deepseek_v4", "index_head_dim", 4),
        ("deepseek_v4", "swiglu_limit", 0),
        ("deepseek_v4", "compress_rates", {"compressed_sparse_attention": 4, "heavily_compressed_attention": 0}),
        ("minimax_m2", "qk_norm_type", "per_head"),
        ("minimax_m2", "attn_type_list", [1, 0, 1]),
        ("nemotron_h", "mlp_hidden_act", "silu"),
        ("nemotron_h", "sliding_window", 8),
        ("granitemoehybrid", "position_embedding_type", "alibi"),
        ("mixtral", "hidden_act", "gelu"),
    ],
)
def test_a_variant_that_we_do_not_compute_is_refused_by_its_field(own_checkpoint, family, field, value):
    folder = own_checkpoint(family)
    text = json.loads((folder / "config.json").read_text()).get("text_config")
    tiny.edit_config(folder, **dict(text_config=text | {field: value}) if text else {field: value})
    with pytest.raises(moezoo.CheckpointError, match=field):
        load(folder)


def test_published_configs_have_transformers_count_of_parameters(tmp_path):
    if not os.environ.get("MOEZOO_CONFIGS"):
        pytest.skip("not run: needs a folder of publishers' config files, named by MOEZOO_CONFIGS")
    paths = sorted(Path(os.environ["MOEZOO_CONFIGS"]).glob("*.json"))
    ours, theirs = {}, {}
    for path in paths:
        fields = json.loads(path.read_text())
        _, config, _ = parse_config(fields, path)
        (tmp_path / "config.json").write_text(path.read_text())
        ours[path.name] = summarize(tmp_path)["total_parameters"]
        with torch.device("meta"):
            model = auto_class(config).from_config(type(config)(**fields))
        decoder = getattr(model.model, "language_model", model.model)
        theirs[path.name] = sum(p.numel() for p in {*decoder.parameters(), *model.lm_head.parameters()})
    assert paths and ours == theirs


@pytest.mark.parametrize(("family", "kind"), [("gemma4", "sliding_attention"), ("deepseek_v4", "compress")])
def test_a_model_with_two_ropes_takes_a_change_only_to_a_named_one(checkpoint, family, kind):
    folder = checkpoint(family)
    for change in (dict(rope_theta=77.0), dict(rope_scaling=dict(rope_type="linear", factor=2.0))):
        with pytest.raises(ValueError, match=f"a RoPE for each of .*{kind}"):
            load(folder, **change)
    config = transformers.AutoConfig.from_pretrained(folder)
    changed = config.get_text_config().rope_parameters[kind]
    changed["rope_theta"] = 77.0
    expected = load_stock(folder, config=config)(prompt()).logits
    assert (expected - stock(folder)(prompt()).logits).abs().max() > 0.01
    assert_close(load(folder, rope_parameters={kind: changed})(prompt()).logits, expected)


@pytest.mark.parametrize(
    ("family", "schemes", "bits"),
    [("kimi_k25", [(4, "int")], 4.75), ("qwen3_5_moe", [(8, "float"), (4, "float")], 4.5)],
)
def test_a_config_alone_gives_the_size_of_quantised_experts(checkpoint, tmp_path, family, schemes, bits):
    """Kimi K2.5 states its quantisation inside `text_config`, and NVIDIA's Qwen3.6 mixes FP8 with NVFP4."""
    fields = json.loads((checkpoint(family) / "config.json").read_text())
    groups = {f"group_{n}": dict(weights=dict(num_bits=width, type=kind)) for n, (width, kind) in enumerate(schemes)}
    (fields["text_config"] if family == "kimi_k25" else fields)["quantization_config"] = dict(config_groups=groups)
    fields["text_config"]["moe_intermediate_size"] = 1 << 16  # so that little else counts
    fields["text_config"]["n_shared_experts"] = 0
    (tmp_path / "config.json").write_text(json.dumps(fields))
    facts = summarize(tmp_path)
    assert 8 * facts["memory_bytes"]["as stored"] / facts["total_parameters"] == pytest.approx(bits, rel=0.05)
