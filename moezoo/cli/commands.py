"""The commands and their options. Each imports what it needs when it runs, so that --help is instant."""

import json
import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Exit, Option, Typer

import moezoo

SERVER_PACKAGES = "starlette", "uvicorn", "pydantic", "llguidance", "prometheus_client"
MOST_RANKS = 256

app = Typer(
    help="Mixture-of-experts and hybrid models on fast CPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[
    str,
    Argument(help="A folder, a GGUF file, or a name on the Hugging Face Hub: owner/repo[:Q4_K_M].", show_default=False),
]
GgufFile = Annotated[str | None, Option(help="Which of MODEL's GGUF files to use.")]
Mmproj = Annotated[
    Path | None, Option(metavar="FILE", help="The vision tower of a GGUF model. By default the file beside it.")
]
Quantize = Annotated[
    str | None,
    Option(
        metavar="int8|int6|int5|int4|int3",
        help="Quantise while loading. int4+int5 also narrows attention and the head.",
    ),
]
CacheDtype = Annotated[str, Option(metavar="auto|float32|float16|int8", help="How keys and values are held.")]
Backend = Annotated[str, Option(metavar="auto|native|torch", help="The CPU kernels, or plain PyTorch.")]
Device = Annotated[str, Option(help="The torch device.")]
GpuExperts = Annotated[int | None, Option(min=0, help="Experts of each layer on the device; the rest stay on the CPU.")]
GpuPrefillThreshold = Annotated[
    int | None, Option(min=1, help="From so many prompt tokens, stream experts to the device.")
]
DynamicExperts = Annotated[bool, Option("--dynamic-experts", help="The device's experts follow the routing.")]
Mtp = Annotated[bool, Option("--mtp", help="Draft with GLM's own draft layer.")]
Ranks = Annotated[int, Option(min=1, max=MOST_RANKS, help="Share each layer among so many processes on this machine.")]
ExpertParallel = Annotated[bool, Option("--expert-parallel", help="Under torchrun, share each layer among machines.")]
System = Annotated[str | None, Option(help="A system message.")]
MaxNewTokens = Annotated[int | None, Option(min=1, help="By default a reply runs to its end, or the context's.")]
Think = Annotated[bool | None, Option("--think/--no-think", help="Whether a model that can reason does so.")]
Effort = Annotated[
    str | None,
    Option(metavar="LEVEL", help="From none, through low, medium and high, to max. The model's nearest is used."),
]
ThinkingBudget = Annotated[
    int | None, Option(min=0, metavar="TOKENS", help="Close the reasoning after so many tokens.")
]
NoLookup = Annotated[bool, Option("--no-lookup", help="Do not draft from the conversation's own text.")]
Temperature = Annotated[float | None, Option(min=0, help="Sample at this temperature. 0 is greedy.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample from the likeliest tokens that have this share.")]
TopK = Annotated[int | None, Option(min=1, help="Sample from this many likeliest tokens.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def _use_threads(count: int | None) -> None:
    if count is not None:
        os.environ["MOEZOO_THREADS"] = str(count)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"moezoo {moezoo.__version__}")
        raise Exit


Threads = Annotated[
    int | None, Option(min=1, max=1024, callback=_use_threads, help="CPU threads. By default one for each core.")
]


@app.callback()
def common(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
    threads: Threads = None,
) -> None:
    """The options that may come before a command. Their callbacks do the work."""


@app.command()
def generate(
    model: Model,
    message: Annotated[
        str | None, Argument(metavar="PROMPT", help="The user's message. Without it, or with -, standard input.")
    ] = None,
    prompt: Annotated[str | None, Option(help="The same as PROMPT.")] = None,
    file: Annotated[Path | None, Option(help="A UTF-8 file that holds the message.")] = None,
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="An image to show before the message. It may be repeated.")
    ] = None,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    gguf_file: GgufFile = None,
    mmproj: Mmproj = None,
    quantize: Quantize = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    think: Think = None,
    reasoning_effort: Effort = None,
    thinking_budget: ThinkingBudget = None,
    backend: Backend = "auto",
    threads: Threads = None,
    cache_dtype: CacheDtype = "auto",
    device: Device = "cpu",
    gpu_experts: GpuExperts = None,
    gpu_prefill_threshold: GpuPrefillThreshold = None,
    dynamic_experts: DynamicExperts = False,
    mtp: Mtp = False,
    ranks: Ranks = 1,
    expert_parallel: ExpertParallel = False,
    as_json: Json = False,
) -> None:
    """Answer one prompt, greedily unless a flag says how to sample."""
    if message is not None and prompt is not None:
        raise ValueError("pass the prompt after the model or with --prompt, not both")
    _hand_to_ranks(ranks, expert_parallel)
    from moezoo.cli import text

    decoding = text.Decoding(max_new_tokens, temperature, top_p, top_k, seed, think, reasoning_effort, thinking_budget)
    loading = dict(quantize=quantize, backend=backend, cache_dtype=cache_dtype, device=device, gpu_experts=gpu_experts)
    loading |= dict(gpu_prefill_threshold=gpu_prefill_threshold, dynamic_experts=dynamic_experts)
    loading |= dict(mtp=mtp, expert_parallel=expert_parallel)
    prompt = prompt if message is None else message
    name = _named(model, gguf_file)
    text.generate(name, prompt, file, system, raw, as_json, loading | dict(mmproj=mmproj), decoding, image or [])


@app.command()
def chat(
    model: Model,
    system: System = None,
    max_new_tokens: MaxNewTokens = None,
    gguf_file: GgufFile = None,
    quantize: Quantize = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    think: Think = None,
    reasoning_effort: Effort = None,
    thinking_budget: ThinkingBudget = None,
    backend: Backend = "auto",
    threads: Threads = None,
    cache_dtype: CacheDtype = "auto",
    device: Device = "cpu",
    gpu_experts: GpuExperts = None,
    gpu_prefill_threshold: GpuPrefillThreshold = None,
    dynamic_experts: DynamicExperts = False,
    mtp: Mtp = False,
    no_lookup: NoLookup = False,
) -> None:
    """Hold a conversation, with the model's own sampling settings unless a flag gives others."""
    from moezoo.cli import text
    from moezoo.cli.chat import chat

    decoding = text.Decoding(max_new_tokens, temperature, top_p, top_k, seed, think, reasoning_effort, thinking_budget)
    loading = dict(quantize=quantize, backend=backend, cache_dtype=cache_dtype, device=device, gpu_experts=gpu_experts)
    loading |= dict(gpu_prefill_threshold=gpu_prefill_threshold, dynamic_experts=dynamic_experts)
    chat(_named(model, gguf_file), system, loading | dict(mtp=mtp), decoding, lookup=not no_lookup)


@app.command()
def serve(
    model: Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        Option(help="Guards every route but /health. Give one for each user. By default MOEZOO_API_KEY."),
    ] = None,
    served_model_name: Annotated[str | None, Option(help="The name that clients see. By default MODEL.")] = None,
    context_length: Annotated[int | None, Option(min=2, help="By default the model's, or what fits.")] = None,
    cache_memory: Annotated[
        float | None, Option(min=1e-4, max=1e6, help="GiB for running and kept sequences. By default half the free.")
    ] = None,
    cache_dir: Annotated[
        Path | None, Option(metavar="FOLDER", help="Also keep prefixes here, across restarts. They show the prompts.")
    ] = None,
    cache_disk: Annotated[
        float | None, Option(min=1e-4, max=1e6, metavar="GIB", help="The most to keep in --cache-dir. By default 20.")
    ] = None,
    no_lookup: NoLookup = False,
    max_running: Annotated[int, Option(min=1, help="Sequences that run at once.")] = 16,
    max_waiting: Annotated[int, Option(min=0, help="Sequences that may wait for them.")] = 256,
    reasoning_field: Annotated[
        Literal["reasoning_content", "reasoning", "both"], Option(help="Where chat replies put the reasoning.")
    ] = "reasoning_content",
    gguf_file: GgufFile = None,
    mmproj: Mmproj = None,
    quantize: Quantize = None,
    backend: Backend = "auto",
    threads: Threads = None,
    cache_dtype: CacheDtype = "auto",
    device: Device = "cpu",
    gpu_experts: GpuExperts = None,
    gpu_prefill_threshold: GpuPrefillThreshold = None,
    dynamic_experts: DynamicExperts = False,
    mtp: Mtp = False,
    ranks: Ranks = 1,
    expert_parallel: ExpertParallel = False,
) -> None:
    """Serve a model over HTTP, to OpenAI's and Anthropic's clients."""
    if missing := [name for name in SERVER_PACKAGES if not find_spec(name)]:
        raise ValueError(f"the server needs {', '.join(missing)}; run pip install 'moezoo[serve]'")
    if not api_key and os.environ.get("MOEZOO_API_KEY"):  # read here, since typer would split it at spaces
        api_key = [os.environ["MOEZOO_API_KEY"]]
    keys = tuple(key.strip() for key in api_key or ())
    if "" in keys:
        raise ValueError("--api-key is empty")
    if cache_disk is not None and cache_dir is None:
        raise ValueError("--cache-disk needs --cache-dir")
    _hand_to_ranks(ranks, expert_parallel)
    from moezoo.cli.serve import serve
    from moezoo.server.service import Settings

    settings = Settings(
        served_model_name or model,
        keys,
        context_length=context_length,
        cache_bytes=None if cache_memory is None else int(cache_memory * 2**30),
        cache_dir=cache_dir and cache_dir.expanduser(),
        disk_bytes=Settings.disk_bytes if cache_disk is None else int(cache_disk * 2**30),
        lookup=not no_lookup,
        max_running=max_running,
        max_waiting=max_waiting,
        reasoning_fields=("reasoning_content", "reasoning") if reasoning_field == "both" else (reasoning_field,),
    )
    loading = dict(quantize=quantize, backend=backend, cache_dtype=cache_dtype, device=device, gpu_experts=gpu_experts)
    loading |= dict(gpu_prefill_threshold=gpu_prefill_threshold, dynamic_experts=dynamic_experts)
    loading |= dict(mtp=mtp, expert_parallel=expert_parallel)
    serve(_named(model, gguf_file), host, port, loading | dict(mmproj=mmproj), settings)


@app.command()
def recipe(
    agent: Annotated[Literal["codex", "claude", "opencode"], Argument(help="The coding agent.", show_default=False)],
    url: Annotated[str, Option(help="Where `moezoo serve` is running.")] = "http://127.0.0.1:8000",
) -> None:
    """Print the shell command that starts a coding agent on a running server, with its model and context length."""
    from moezoo.cli.recipes import recipe

    print(recipe(agent, url))


@app.command(context_settings=dict(allow_interspersed_args=False, ignore_unknown_options=True))
def launch(
    program: Annotated[list[str], Argument(help="A Python file and its arguments.", show_default=False)],
    ranks: Annotated[int, Option(min=1, max=MOST_RANKS, help="How many processes to start.", show_default=False)],
) -> None:
    """Run a program that loads with expert_parallel=True, as several ranks on this machine."""
    from moezoo.parallel.launch import launch

    raise Exit(launch(ranks, program))


@app.command()
def convert(
    model: Model,
    out: Annotated[Path, Argument(help="A new or empty folder.", show_default=False)],
    gguf_file: GgufFile = None,
    mmproj: Mmproj = None,
    quantize: Quantize = None,
    size: Annotated[
        str | None, Option(metavar="60GB", help="Choose each matrix's format so that the weight files fit in this.")
    ] = None,
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="A UTF-8 text by which to choose the formats and to round.")
    ] = None,
    threads: Threads = None,
) -> None:
    """Write a model in the packed format, which loads by memory mapping. Run it again to resume.

    An adapter is merged into its base.
    """
    if size is not None and quantize is not None:
        raise ValueError("pass --size or --quantize, not both")
    from moezoo.cli.convert import convert

    convert(_named(model, gguf_file), out, quantize, mmproj, size, calibration)


@app.command()
def verify(
    model: Model,
    reference: Annotated[str | None, Option(help="The checkpoint with the right weights. By default MODEL.")] = None,
    gguf_file: GgufFile = None,
    quantize: Quantize = None,
    backend: Backend = "auto",
    threads: Threads = None,
    text: Annotated[str | None, Option(help="The text to run.")] = None,
    tokens: Annotated[int | None, Option(min=2, help="How many tokens to run.")] = None,
    as_json: Json = False,
) -> None:
    """Compare a model with its reference, part by part. Exits with 1 if a part is wrong."""
    from transformers.utils.logging import set_verbosity_error

    from moezoo.kernels.threads import limit_torch_threads

    limit_torch_threads()
    set_verbosity_error()  # its modules advertise GPU packages
    report = moezoo.verify(
        _named(model, gguf_file), reference, quantize=quantize, backend=backend, text=text, tokens=tokens
    )
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    raise Exit(0 if report.ok else 1)


@app.command()
def perplexity(
    model: Model,
    file: Annotated[Path, Argument(help="A UTF-8 text.", show_default=False)],
    reference: Annotated[str | None, Option(help="Another checkpoint, for KL divergence and agreement.")] = None,
    gguf_file: GgufFile = None,
    quantize: Quantize = None,
    backend: Backend = "auto",
    threads: Threads = None,
    cache_dtype: CacheDtype = "auto",
    context: Annotated[int, Option(min=1, help="Tokens in a window.")] = 512,
    tokens: Annotated[int | None, Option(min=2, help="Use only the start of the text.")] = None,
    as_json: Json = False,
) -> None:
    """Score a text. With a reference, also say how far the model's predictions are from its."""
    import torch

    from moezoo.cli import text
    from moezoo.harness.perplexity import perplexity

    name, loading = _named(model, gguf_file), dict(quantize=quantize, backend=backend, cache_dtype=cache_dtype)
    content = text.read_prompt(None, file)
    ids = text.open_tokenizer(name, loading)(content, verbose=False)["input_ids"][:tokens]
    if len(ids) < 2:
        raise ValueError(f"{file} has fewer than two tokens")
    if reference and moezoo.load_tokenizer(reference)(content, verbose=False)["input_ids"][:tokens] != ids:
        raise ValueError("the reference's tokenizer splits the text differently, so the two cannot be compared")
    subject = moezoo.from_pretrained(name, **loading)  # type: ignore[arg-type]
    other = None if reference is None else moezoo.from_pretrained(reference, exact=True)
    if other and other.lm_head.shape[0] != subject.lm_head.shape[0]:
        raise ValueError("the reference has another vocabulary, so the two cannot be compared")
    facts = perplexity(subject, torch.tensor(ids), context, other)
    _show(facts, [(name.replace("_", " "), f"{value:.6g}") for name, value in facts.items()], as_json)


@app.command("lm-eval", context_settings=dict(allow_extra_args=True, ignore_unknown_options=True, help_option_names=[]))
def lm_eval(context: Context) -> None:
    """Run lm-eval, with its own flags, and with --model moezoo."""
    if not find_spec("lm_eval"):
        raise ValueError("this command needs lm-eval; run pip install 'lm-eval[hf]'")
    from lm_eval.__main__ import cli_evaluate

    import moezoo.harness.lm_eval  # noqa: F401

    sys.argv = ["lm-eval", *context.args]
    cli_evaluate()


@app.command()
def inspect(model: Model, gguf_file: GgufFile = None, as_json: Json = False) -> None:
    """Describe a model and say whether it fits, without reading its weights."""
    from moezoo.cli.tables import inspect_rows
    from moezoo.loaders import opening, summary

    facts = summary.summarize(opening.find_model(_named(model, gguf_file)))
    _show(facts, inspect_rows(facts, _named(model, gguf_file)), as_json)


@app.command()
def bench(
    model: Annotated[str | None, Argument(help="As for generate. Without one, --isas uses random weights.")] = None,
    gguf_file: GgufFile = None,
    quantize: Quantize = None,
    backend: Backend = "auto",
    threads: Threads = None,
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the timed prefill.")] = 512,
    new_tokens: Annotated[int, Option(min=1, help="The length of the timed decode.")] = 64,
    repeats: Annotated[int, Option(min=1)] = 3,
    isas: Annotated[bool, Option("--isas", help="Time every instruction set that this machine can run.")] = False,
    as_json: Json = False,
) -> None:
    """Measure prefill, decode and memory."""
    from moezoo.cli.tables import bench_rows, isa_rows
    from moezoo.harness import speed
    from moezoo.kernels.threads import limit_torch_threads

    limit_torch_threads()
    if isas and backend == "torch":
        raise ValueError("--isas times the kernels, so it cannot go with --backend torch")
    if model is not None:
        loaded = moezoo.from_pretrained(
            _named(model, gguf_file), quantize=quantize, backend="native" if isas else backend
        )
    elif isas:
        loaded = speed.random_model(quantize or "int8")
    else:
        raise ValueError("name a model, or pass --isas to time the kernels on random weights")
    facts = (speed.bench_isas if isas else speed.bench)(loaded, prompt_tokens, new_tokens, repeats)
    _show(facts, (isa_rows if isas else bench_rows)(facts), as_json)


@app.command()
def info(threads: Threads = None, as_json: Json = False) -> None:
    """Show the kernels and threads that this machine will use."""
    from importlib.metadata import version

    from moezoo.harness.speed import cpu_name
    from moezoo.kernels import isas
    from moezoo.kernels.threads import thread_counter
    from moezoo.models.family import FAMILIES

    try:
        isa = isas.choose_isa()
        usable = isas.extension().usable_isas()
    except isas.KernelsMissing as error:
        isa = None
        usable = []
        print(f"warning: {error}", file=sys.stderr)
    facts = dict(version=moezoo.__version__, cpu=cpu_name(), isa=isa, usable_isas=usable, threads=thread_counter()())
    facts |= {package: version(package) for package in ("torch", "transformers")} | dict(families=sorted(FAMILIES))
    rows = [
        (name.replace("_", " "), ", ".join(value) if isinstance(value, list) else value)
        for name, value in facts.items()
    ]
    _show(facts, [(name, value or "none") for name, value in rows], as_json)


def _hand_to_ranks(count: int, expert_parallel: bool) -> None:
    """With --ranks, this process only starts the same command so many times, and waits."""
    if count == 1:
        return
    if expert_parallel and "RANK" in os.environ:
        raise ValueError("--ranks starts the ranks itself, so it cannot run under torchrun")
    from moezoo.parallel.launch import launch

    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)  # of the options, among which the last --ranks holds
    raise Exit(launch(count, ["-m", "moezoo", *words[:end], "--ranks", "1", "--expert-parallel", *words[end:]]))


def _named(model: str, gguf_file: str | None) -> str:
    return model if gguf_file is None else f"{model}:{gguf_file}"


def _show(facts: dict[str, Any], rows: list[tuple[str, Any]], as_json: bool) -> None:
    width = max(len(name) for name, _ in rows)
    print(json.dumps(facts, indent=2) if as_json else "\n".join(f"{name:{width}}  {value}" for name, value in rows))
