"""Bad files and bad options are named; harmless variants load."""

import json
import random
import re
import shutil
import socket
import warnings
from inspect import signature

import pytest
import tiny
import torch
import transformers
from helpers import FAMILIES, ROOT, assert_close, load, load_stock, prompt, python, quick_for
from quantized import quantized_pair
from safetensors.torch import save_file

import moezoo
from moezoo import CheckpointError
from moezoo.hf import options
from moezoo.kernels import _native, isas, threads
from moezoo.loaders import memory
from moezoo.loaders.config import read_config, read_generation_config
from moezoo.loaders.convert import convert
from moezoo.loaders.load import Storage

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def sharded(checkpoint, tmp_path):
    load_stock(checkpoint("glm4_moe")).save_pretrained(tmp_path / "sharded", max_shard_size="300KB")
    return tmp_path / "sharded"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop(EXPERT), f"{EXPERT} is missing"),
        (lambda t: t.pop("model.norm.weight"), "model.norm.weight is missing"),
        (lambda t: t.pop("lm_head.weight"), "lm_head.weight is missing"),
        (lambda t: t.update(stray=torch.ones(1)), "stray .* belongs to no part"),
        (
            lambda t: t.update({"model.norm.gamma": t.pop("model.norm.weight")}),
            "model.norm.weight is missing.*model.norm.gamma",
        ),
        (
            lambda t: t.update({EXPERT: t[EXPERT].T}),
            rf"{EXPERT} .* has shape \[64, 48\], but config.json implies \[48, 64\]",
        ),
        (lambda t: t.update({EXPERT: t[EXPERT].int()}), f"{EXPERT} has type torch.int32"),
        (
            lambda t: t.update({"model.layers.3.input_layernorm.weight": torch.ones(64)}),
            "model.layers.3.input_layernorm",
        ),
        (lambda t: t[EXPERT][0].fill_(torch.nan), f"{EXPERT} cannot be quantised"),
    ],
)
def test_every_tensor_is_accounted_for(own_checkpoint, change, message):
    folder = own_checkpoint("glm4_moe")
    change(tensors := tiny.read(folder))
    with pytest.raises(CheckpointError, match=message):
        load(tiny.store(folder, tensors), quantize="int8")


def shard(folder):
    return sorted(folder.glob("model-*"))[1]


def keep_only(folder, name):
    for path in folder.glob("model*"):
        path.unlink()
    (folder / name).write_bytes(b"data")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: shard(f).unlink(), "model-00002.* is missing"),
        (lambda f: shard(f).write_bytes(shard(f).read_bytes()[:-9]), "model-00002.* is truncated"),
        (lambda f: shard(f).write_bytes(b""), "model-00002.* is truncated"),
        (lambda f: shard(f).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\n"), "git lfs pull"),
        (lambda f: (f / "config.json").write_text('{"model_type": '), "config.json is not valid JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "config.json must hold a JSON object"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "generation_config.json").write_text("{"), "generation_config.json is not valid JSON"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {"a": "../x.safetensors"}}'), "points outside its folder"),
        (lambda f: (f / INDEX).write_text('{"weight_map": {"a": "/x.safetensors"}}'), "points outside its folder"),
        (lambda f: (f / INDEX).write_text("{}"), "has no weight_map"),
        (lambda f: keep_only(f, "model.gguf"), "model.gguf is not a GGUF file"),
        (lambda f: keep_only(f, "pytorch_model.bin"), "pickled weights"),
        (lambda f: tiny.edit_config(f, model_type="llama"), "model_type 'llama'; moezoo runs .*falcon_h1"),
        (lambda f: tiny.edit_config(f, quantization_config=dict(rotation="hadamard")), "has a rotation"),
        (lambda f: (f / "adapter_config.json").write_text("{}"), "adapter_config.json"),
        (lambda f: tiny.edit_config(f, rope_theta=7), "rope_theta as both 500.0 and 7|rope_theta as both 7 and 500"),
        (lambda f: tiny.edit_config(f, rope_scaling=dict(partial_rotary_factor=1)), "disagree on partial_rotary"),
        (lambda f: tiny.edit_config(f, num_hidden_layers=2), "model.layers.2.* belongs to no part"),
        (lambda f: tiny.edit_config(f, num_hidden_layers=10**9), "num_hidden_layers must be .* 1 to 1,024"),
        (lambda f: tiny.edit_config(f, vocab_size=10**15), "vocab_size must be"),
        (lambda f: tiny.edit_config(f, hidden_size=128), "config.json implies"),
        (lambda f: tiny.edit_config(f, num_experts_per_tok=5), "cannot choose 5 of 4"),
        (lambda f: tiny.edit_config(f, hidden_act="gelu"), "only silu"),
        (lambda f: tiny.edit_config(f, rope_parameters=dict(rope_type="dynamic", factor=2.0)), "rope_type 'dynamic'"),
    ],
)
def test_damaged_folders_name_the_cause(sharded, damage, message):
    damage(sharded)
    with pytest.raises(CheckpointError, match=message):
        moezoo.from_pretrained(sharded)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", "0.7"),
        ("top_k", 2.5),
        ("max_new_tokens", True),
        ("do_sample", "false"),
        ("eos_token_id", [2, "</s>"]),
        ("bad_words_ids", [3]),
        ("stop_strings", 4),
        ("exponential_decay_length_penalty", [1]),
    ],
)
def test_a_generation_setting_of_the_wrong_type_is_named_at_load(own_checkpoint, field, value):
    folder = own_checkpoint("granitemoe")
    (folder / "generation_config.json").write_text(json.dumps({field: value}))
    with pytest.raises(CheckpointError, match=f"generation_config.json is not usable: {field} must be"):
        moezoo.from_pretrained(folder)


def test_every_generation_setting_has_a_type(own_checkpoint):
    folder = own_checkpoint("granitemoe")
    config = read_config(folder)[1]
    unused = {"cache_implementation", "transformers_version", "_from_model_config"}
    for field in vars(transformers.GenerationConfig()).keys() - unused:
        value = 1 if field in ("constraints", "force_words_ids") else [{}]
        (folder / "generation_config.json").write_text(json.dumps({field: value}))
        with pytest.raises(CheckpointError, match=f"{field} must be"):
            read_generation_config(folder, config)


def test_generation_settings_in_config_json_are_checked_too(own_checkpoint):
    folder = own_checkpoint("granitemoe")
    (folder / "generation_config.json").unlink()
    tiny.edit_config(folder, min_p="low")
    with pytest.raises(CheckpointError, match="/config.json is not usable: min_p must be"):
        moezoo.from_pretrained(folder)


def test_generation_settings_take_numbers_as_any_json_writer_gives_them(own_checkpoint):
    folder = own_checkpoint("granitemoe")
    fields = dict(do_sample=True, temperature=2, top_k=5.0, top_p=None, eos_token_id=[2.0], sequence_bias=[[[9], 99]])
    (folder / "generation_config.json").write_text(json.dumps(fields))
    assert moezoo.from_pretrained(folder).generate(prompt(1, 4), max_new_tokens=2)[0, 4:].tolist() == [9, 9]


def test_ordinary_variants_of_a_config_and_a_path(own_checkpoint, tmp_path, monkeypatch):
    folder = own_checkpoint("gpt_oss")
    expected = load(folder)(prompt()).logits
    fields = json.loads((folder / "config.json").read_text())
    rope = {
        name.removeprefix("rope_"): int(v) if isinstance(v, float) else v
        for name, v in fields["rope_parameters"].items()
    }
    older = {name: value for name, value in fields.items() if name != "rope_parameters"} | dict(
        rope_theta=rope.pop("theta"), rope_scaling=rope
    )
    extra = dict(
        to_dict=1,
        notes={"a": [None]},
        num_labels=10**12,
        attn_implementation="someone/kernel",
        auto_map={"AutoConfig": "x.Y"},
    )
    folder = shutil.move(folder, tmp_path / "mes modèles [v2]")
    monkeypatch.setenv("HOME", str(tmp_path))
    for text in (
        b"\xef\xbb\xbf" + json.dumps(fields, indent=2).replace("\n", "\r\n").encode(),
        json.dumps(fields).encode("utf-16"),
        json.dumps(older).encode(),
        json.dumps(json.loads(json.dumps(fields), parse_int=float)).encode(),
        json.dumps(fields | extra).encode(),
    ):
        (folder / "config.json").write_bytes(text)
        assert torch.equal(moezoo.from_pretrained("~/mes modèles [v2]", exact=True)(prompt()).logits, expected)


ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    7,
    10**6,
    10**30,
    0.5,
    -2.5,
    float("inf"),
    float("nan"),
    "",
    "x",
    "../x",
    [],
    [1],
    ["a", 2],
    {},
    {"a": 1},
]


def mutated(rng, value):
    """One field, at any depth, is dropped or given an odd value."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = mutated(rng, value[key])
    return value


def mutated_shard(rng, data):
    size = int.from_bytes(data[:8], "little")
    if rng.random() < 0.2:
        place = rng.randrange(8 + size)
        return data[:place] + bytes([rng.randrange(256)]) + data[place + 1 :]
    header = json.loads(data[8 : 8 + size])
    name = rng.choice(list(header))
    if "moezoo.layouts" in header["__metadata__"] and rng.random() < 0.6:
        header["__metadata__"]["moezoo.layouts"] = json.dumps(
            mutated(rng, json.loads(header["__metadata__"]["moezoo.layouts"]))
        )
    elif name != "__metadata__" and rng.random() < 0.6:  # changes that the format itself allows
        shape = header[name]["shape"]
        header[name] |= rng.choice(
            [dict(shape=shape[::-1]), dict(shape=[1, *shape]), dict(dtype="I32"), dict(dtype="U32"), dict(dtype="I8")]
        )
    else:
        header = mutated(rng, header)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[8 + size :]


@pytest.mark.parametrize(
    "kind", [*quick_for("gpt_oss"), "converted", "fp8-ragged", "gptq-ordered", "awq", "compressed-int4"]
)
@pytest.mark.extended
def test_fuzzed_files_load_and_run_or_raise_checkpoint_error(own_checkpoint, tmp_path, kind, rounds=80):
    rng = random.Random(kind)
    folder = own_checkpoint(kind if kind in FAMILIES else "falcon_h1")
    if kind == "converted":
        convert(folder, folder := tmp_path / "converted", Storage("int4"))
    elif kind not in FAMILIES:
        folder = quantized_pair(kind, folder, tmp_path)[0]
    files = [*[folder / "config.json"] * 4, *sorted(folder.glob("*.safetensors*")), folder / "generation_config.json"]
    outcomes = set()
    for _ in range(rounds):
        path = rng.choice(files)
        clean = path.read_bytes()
        path.unlink()  # a model may still be mapped from it
        path.write_bytes(
            json.dumps(mutated(rng, json.loads(clean))).encode()
            if path.suffix == ".json"
            else mutated_shard(rng, clean)
        )
        try:
            moezoo.from_pretrained(folder)(prompt(1, 9) % 8)
            outcomes.add("loaded")
        except CheckpointError:
            outcomes.add("refused")
        path.unlink()
        path.write_bytes(clean)
    assert outcomes == {"loaded", "refused"}


OPTIONS = [name for name, p in signature(moezoo.from_pretrained).parameters.items() if p.kind == p.KEYWORD_ONLY]


@pytest.mark.parametrize("option", OPTIONS)
def test_an_option_is_a_default_or_an_error_that_names_it(checkpoint, option):
    folder = checkpoint("granitemoe")
    assert torch.equal(
        moezoo.from_pretrained(folder, **{option: None})(prompt()).logits,
        moezoo.from_pretrained(folder)(prompt()).logits,
    )
    for bad in (-1, *(() if option in "revision cache_dir token subfolder gguf_file config" else ["misspelt"])):
        with pytest.raises(ValueError, match=option):
            moezoo.from_pretrained(folder, **{option: bad})
    with pytest.raises(ValueError, match=f"no option {option}x"):
        moezoo.AutoModelForCausalLM.from_pretrained(folder, **{f"{option}x": None})


def test_what_is_not_a_folder(checkpoint):
    for name, message in [
        ("./nowhere", "there is no folder"),
        (checkpoint("granitemoe") / "model.safetensors", "pass its folder"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            moezoo.from_pretrained(name)


def test_a_cached_model_needs_no_network(sharded, tmp_path, monkeypatch):
    repository = tmp_path / "cache/models--owner--model"
    revision = "a" * 40
    shutil.copytree(sharded, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("the network was touched"))
    offline = dict(cache_dir=tmp_path / "cache", local_files_only=True)
    assert torch.equal(
        moezoo.from_pretrained("owner/model", **offline)(prompt()).logits,
        moezoo.from_pretrained(sharded)(prompt()).logits,
    )
    with pytest.raises(CheckpointError, match="owner/other is not a folder"):
        moezoo.from_pretrained("owner/other", **offline)


def test_the_theta_survives_an_old_style_rope_scaling(own_checkpoint):
    folder = own_checkpoint("glm4_moe")
    plain = dict(rope_type="default", rope_theta=500.0, partial_rotary_factor=0.5)
    tiny.edit_config(folder, rope_parameters=plain | dict(rope_type="linear", factor=3.0))
    expected = load_stock(folder)(prompt()).logits
    for spelling in ("type", "rope_type"):
        tiny.edit_config(folder, rope_parameters=plain, rope_scaling={spelling: "linear", "factor": 3})
        assert_close(load(folder)(prompt()).logits, expected)


@pytest.mark.extended
def test_more_shards_than_the_process_may_open(own_checkpoint):
    folder = own_checkpoint("glm4_moe")
    expected = load(folder)(prompt()).logits
    tensors = tiny.read(folder)
    (folder / "model.safetensors").unlink()
    for index, (name, tensor) in enumerate(tensors.items()):
        save_file({name: tensor}, folder / f"{index}.safetensors")
    (folder / INDEX).write_text(json.dumps(dict(weight_map={n: f"{i}.safetensors" for i, n in enumerate(tensors)})))
    program = """if True:
        import resource, sys, moezoo, torch
        resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
        print(moezoo.from_pretrained(sys.argv[1], exact=True)(torch.tensor([eval(sys.argv[2])])).logits[0, -1].tolist())
    """
    result = python("-c", program, folder, prompt()[0].tolist())
    assert len(tensors) > 96 and result.returncode == 0, result.stderr
    assert_close(torch.tensor(json.loads(result.stdout)), expected[0, -1])


def test_a_load_that_cannot_fit_says_so_first(checkpoint, tmp_path, monkeypatch):
    convert(checkpoint("glm4_moe"), tmp_path / "mapped", Storage())
    monkeypatch.setattr(memory, "available_memory", lambda: 400_000)
    with pytest.raises(MemoryError, match=r'need 1.0 MiB, but 0.4 MiB is free. Use quantize="int8".*moezoo convert'):
        load(checkpoint("glm4_moe"))
    assert load(tmp_path / "mapped").get_memory_footprint() > 400_000


def test_without_kernels_auto_warns_once_and_native_refuses(checkpoint, monkeypatch):
    def missing(name):
        raise ImportError(name)

    expected = load(checkpoint("granitemoe"), "torch", quantize="int8")(prompt()).logits
    monkeypatch.setattr(isas, "import_module", missing)
    options.warn_once.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        models = [moezoo.from_pretrained(checkpoint("granitemoe"), quantize="int8") for _ in range(2)]
    assert ["plain PyTorch" in str(warning.message) for warning in caught] == [True]
    assert torch.equal(models[1](prompt()).logits, expected)
    with pytest.raises(ValueError, match="Install a C compiler"):
        load(checkpoint("granitemoe"))


def test_moezoo_isa_forces_or_refuses(checkpoint, monkeypatch):
    monkeypatch.setenv("MOEZOO_ISA", "portable")
    assert load(checkpoint("granitemoe")).model.kernels.isa == "portable"
    monkeypatch.setattr(isas.extension(), "usable_isas", lambda: ["portable", "avx2"])
    for isa, message in [("avx512", "this machine cannot run it"), ("sse9", "no such instruction set")]:
        monkeypatch.setenv("MOEZOO_ISA", isa)
        with pytest.raises(ValueError, match=message):
            load(checkpoint("granitemoe"))


def write_control_groups(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": membership}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize("line", ["memory,hugetlb", "hugetlb,memory"])
@pytest.mark.parametrize("folder", ["memory,hugetlb", "hugetlb,memory", "memory"])
def test_the_memory_limit_is_found_under_any_order_of_controllers(tmp_path, line, folder):
    write_control_groups(tmp_path, f"5:{line}:/a/b", {f"{folder}/a/memory.limit_in_bytes": "4096"})
    assert memory.available_memory(tmp_path) == 4096


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "200000 100000"}, 2),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "50000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            1,
        ),
        *(
            (f"3:{line}:/x", {f"{folder}/x/cpu.cfs_quota_us": "150000", f"{folder}/x/cpu.cfs_period_us": "100000"}, 2)
            for line in ("cpu,cpuacct", "cpuacct,cpu")
            for folder in ("cpu,cpuacct", "cpuacct,cpu", "cpu")
        ),
        ("3:cpu:/", {"cpuset/cpu.cfs_quota_us": "50000", "cpuset/cpu.cfs_period_us": "100000"}, 64),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("", {}, 64),
    ],
)
def test_threads_respect_the_container(tmp_path, monkeypatch, membership, files, expected):
    write_control_groups(tmp_path, membership, files)
    quota = threads.cpu_quota(tmp_path)
    monkeypatch.setattr(threads, "cpu_quota", lambda: quota)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    assert threads.thread_counter()() == expected
    monkeypatch.setenv("MOEZOO_THREADS", "5")
    assert threads.thread_counter()() == 5
    monkeypatch.setenv("MOEZOO_THREADS", "0")
    with pytest.raises(ValueError, match="MOEZOO_THREADS"):
        threads.thread_counter()


@pytest.mark.parametrize(("vendor", "expected"), [("GenuineIntel", "avx512_vnni"), ("AuthenticAMD", "avx512_bf16")])
def test_bfloat16_products_are_the_default_only_where_they_are_faster(monkeypatch, vendor, expected):
    monkeypatch.setattr(isas, "read_words", lambda path: ["vendor_id", ":", vendor])
    vectors = ["portable", *isas.X86_ISAS[:-1]]
    assert [isas.default_isa(vectors[:count]) for count in range(1, 7)] == [*vectors[:5], expected]


@pytest.mark.parametrize(
    ("platform", "present", "expected"),
    [
        ("linux", ["portable", *isas.X86_ISAS], "amx"),
        ("linux", ["portable", *isas.ARM_ISAS], "neon_i8mm"),
        ("darwin", ["portable", *isas.ARM_ISAS], "neon_dotprod"),
    ],
)
def test_a_rule_chooses_the_instruction_set_and_runs_no_product(monkeypatch, platform, present, expected):
    monkeypatch.setattr(_native, "usable_isas", lambda: present)
    monkeypatch.setattr(_native, "Ops", None)
    monkeypatch.setattr("sys.platform", platform)
    monkeypatch.delenv("MOEZOO_ISA", raising=False)
    assert isas.choose_isa() == expected


@pytest.mark.parametrize("granted", [True, False])
def test_amx_is_used_only_with_the_systems_permission(monkeypatch, granted):
    monkeypatch.setattr(_native, "present_isas", lambda: ["portable", "avx512_vnni", "amx"])
    monkeypatch.setattr(_native, "request_tiles", lambda: granted)
    monkeypatch.delenv("MOEZOO_ISA", raising=False)
    assert isas.choose_isa() == ("amx" if granted else "avx512_vnni")


def test_every_instruction_set_has_a_name_a_row_and_a_source():
    sources = ROOT / "moezoo/kernels/csrc"
    rows = re.findall(r"_ISA\((\w+),", (sources / "dispatch.c").read_text())
    assert list(isas.ISAS) == ["portable", *rows]
    assert {path.name for path in sources.glob("isa_*.c")} == {f"isa_{name}.c" for name in isas.ISAS}
