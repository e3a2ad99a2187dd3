"""The commands and their options. Each imports what it needs when it runs, so that --help is instant."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option, Typer

import moezoo

app = Typer(
    help="Mixture-of-experts and hybrid models on fast CPU kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Model = Annotated[str, Argument(help="A checkpoint folder, or a name on the Hugging Face Hub.", show_default=False)]
Quantize = Annotated[str | None, Option(metavar="int8|int4", help="Quantise the weights while loading.")]
Backend = Annotated[str, Option(metavar="auto|native|torch", help="The CPU kernels, or plain PyTorch.")]
Device = Annotated[str, Option(help="The torch device.")]
GpuExperts = Annotated[int | None, Option(min=0, help="Experts of each layer on the device; the rest stay on the CPU.")]
Mtp = Annotated[bool, Option("--mtp", help="Draft with GLM's own draft layer.")]
NewTokens = Annotated[int, Option(min=1, help="The most tokens to generate.")]
Temperature = Annotated[float | None, Option(min=0, help="Sample at this temperature. Without it, decoding is greedy.")]
TopP = Annotated[float | None, Option(min=0, max=1, help="Sample from the likeliest tokens that have this share.")]
TopK = Annotated[int | None, Option(min=1, help="Sample from this many likeliest tokens.")]
Seed = Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(help="The user's message.", show_default=False)],
    max_new_tokens: NewTokens = 256,
    quantize: Quantize = None,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    gpu_experts: GpuExperts = None,
    mtp: Mtp = False,
    expert_parallel: Annotated[bool, Option("--expert-parallel", help="Under torchrun, share the experts.")] = False,
) -> None:
    """Answer one prompt."""
    from moezoo.cli import text

    decoding = text.decoding_options(max_new_tokens, temperature, top_p, top_k, seed, mtp)
    loading = dict(quantize=quantize, backend=backend, device=device, gpu_experts=gpu_experts, mtp=mtp)
    text.generate(model, prompt, raw, loading | dict(expert_parallel=expert_parallel), decoding)


@app.command()
def chat(
    model: Model,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_new_tokens: NewTokens = 2048,
    quantize: Quantize = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    seed: Seed = None,
    backend: Backend = "auto",
    device: Device = "cpu",
    gpu_experts: GpuExperts = None,
    mtp: Mtp = False,
) -> None:
    """Hold a conversation. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D or /exit leaves."""
    from moezoo.cli import text

    decoding = text.decoding_options(max_new_tokens, temperature, top_p, top_k, seed, mtp)
    text.chat(
        model,
        system,
        dict(quantize=quantize, backend=backend, device=device, gpu_experts=gpu_experts, mtp=mtp),
        decoding,
    )


@app.command()
def convert(
    model: Model, out: Annotated[Path, Argument(help="A new folder.", show_default=False)], quantize: Quantize = None
) -> None:
    """Write a model in the packed format, which loads by memory mapping. Run it again to resume."""
    from moezoo.hf.options import storage_options
    from moezoo.loaders import convert, hub, summary

    storage = storage_options(quantize, None)
    convert.unused_folder(out)
    convert.convert(hub.locate(model, side_files=True, before_download=summary.summarize), out, storage)
    print(out)


@app.command()
def verify(
    model: Model,
    reference: Annotated[str | None, Option(help="The checkpoint with the right weights. By default MODEL.")] = None,
    quantize: Quantize = None,
    backend: Backend = "auto",
    text: Annotated[str | None, Option(help="The text to run.")] = None,
    tokens: Annotated[int | None, Option(min=2, help="How many tokens to run.")] = None,
    as_json: Json = False,
) -> None:
    """Compare a model with its reference, part by part. Exits with 1 if a part is wrong."""
    from transformers.utils.logging import set_verbosity_error

    set_verbosity_error()  # its modules advertise GPU packages
    report = moezoo.verify(model, reference, quantize=quantize, backend=backend, text=text, tokens=tokens)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    raise Exit(0 if report.ok else 1)


@app.command()
def inspect(model: Model, as_json: Json = False) -> None:
    """Describe a model and say whether it fits, without reading its weights."""
    from moezoo.cli.tables import inspect_rows
    from moezoo.loaders import hub, summary

    facts = summary.summarize(hub.locate(model, weights=False))
    _show(facts, inspect_rows(facts), as_json)


@app.command()
def bench(
    model: Model,
    quantize: Quantize = None,
    backend: Backend = "auto",
    prompt_tokens: Annotated[int, Option(min=1, help="The length of the timed prefill.")] = 512,
    new_tokens: Annotated[int, Option(min=1, help="The length of the timed decode.")] = 64,
    repeats: Annotated[int, Option(min=1)] = 3,
    as_json: Json = False,
) -> None:
    """Measure prefill, decode and memory."""
    from moezoo.cli.tables import bench_rows
    from moezoo.harness import speed
    from moezoo.kernels.threads import limit_torch_threads

    limit_torch_threads()
    facts = speed.bench(
        moezoo.from_pretrained(model, quantize=quantize, backend=backend), prompt_tokens, new_tokens, repeats
    )
    _show(facts, bench_rows(facts), as_json)


@app.command()
def info(as_json: Json = False) -> None:
    """Show the kernels and threads that this machine will use."""
    from importlib.metadata import version

    from moezoo.harness.speed import cpu_name
    from moezoo.kernels import isas, threads
    from moezoo.models.family import FAMILIES

    try:
        isa = isas.choose_isa()
        usable = isas.extension().usable_isas()
    except isas.KernelsMissing as error:
        isa = None
        usable = []
        print(f"warning: {error}", file=sys.stderr)
    facts = dict(
        version=moezoo.__version__, cpu=cpu_name(), isa=isa, usable_isas=usable, threads=threads.thread_counter()()
    )
    facts |= {package: version(package) for package in ("torch", "transformers")} | dict(families=sorted(FAMILIES))
    rows = [
        (name.replace("_", " "), ", ".join(value) if isinstance(value, list) else value)
        for name, value in facts.items()
    ]
    _show(facts, [(name, value or "none") for name, value in rows], as_json)


def _show(facts: dict[str, Any], rows: list[tuple[str, Any]], as_json: bool) -> None:
    width = max(len(name) for name, _ in rows)
    print(json.dumps(facts, indent=2) if as_json else "\n".join(f"{name:{width}}  {value}" for name, value in rows))
