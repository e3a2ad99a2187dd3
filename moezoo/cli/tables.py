"""The rows that `inspect`, `convert` and `bench` print for people."""

from itertools import groupby
from typing import Any

from moezoo.loaders.fitting.fit import Outcome
from moezoo.loaders.memory import fitting_command, gibibytes


def inspect_rows(facts: dict[str, Any], name: str) -> list[tuple[str, Any]]:
    verdicts = {True: "fits", False: "does not fit (a converted copy still runs, from disk)", None: ""}
    formats = ", ".join(f"{_count(count)} in {format}" for format, count in facts["stored_formats"].items())
    return [
        *([("adapter", _adapter(facts["adapter"]))] if facts["adapter"] else []),
        ("model type", facts["model_type"]),
        ("size", f"{facts['layers']} layers, width {facts['hidden_size']:,}, vocabulary {facts['vocab_size']:,}"),
        *(("layers", f"{count} x {kind}") for kind, count in facts["layer_kinds"].items()),
        ("parameters", f"{facts['total_parameters']:,} in all, {facts['active_parameters']:,} active"),
        ("stored", formats + ("" if facts["headers_checked"] else " (going by the config; the weights are not here)")),
        ("cache", f"{facts['cache_bytes_per_token']:,} bytes a token"),
        ("free memory", "unknown" if facts["available_bytes"] is None else gibibytes(facts["available_bytes"])),
        *(
            (label, f"{gibibytes(size):>11}  {verdicts[facts['fits'][label]]}")
            for label, size in facts["memory_bytes"].items()
        ),
        *([("to fit", fitting_command(name, facts["fitting_size"]))] if facts["fitting_size"] else []),
    ]


def conversion_lines(outcome: Outcome) -> list[str]:
    weights = sum(outcome.mix.values())
    lines = [f"{outcome.size / 1e6:,.1f} MB of weight files, {8 * outcome.size / weights:.2f} bits a weight"]
    for role, pairs in groupby(outcome.mix.items(), lambda pair: pair[0][0]):
        lines.append(f"{role}: {', '.join(f'{_count(count)} in {format}' for (_, format), count in pairs)}")
    if outcome.mean_kl is not None:
        lines.append(
            f"mean KL divergence from the source: {outcome.mean_kl:.4g}, on {outcome.held_out_tokens:,} held-out tokens"
        )
    return lines


def bench_rows(facts: dict[str, Any]) -> list[tuple[str, Any]]:
    def speed(work: str, tokens: str) -> str:
        low, high = facts[f"{work}_range"]
        return (
            f"{facts[f'{work}_tokens_per_second']:.1f} tokens/s ({low:.1f} to {high:.1f}) over {facts[tokens]} tokens"
        )

    rows = [
        ("machine", f"{facts['cpu']}, {facts['isa'] or 'torch backend'}, {facts['threads']} threads"),
        ("prefill", speed("prefill", "prompt_tokens")),
        ("decode", speed("decode", "new_tokens")),
        ("peak memory", gibibytes(facts["peak_memory_bytes"])),
    ]
    if bandwidth := facts["memory_bandwidth_bytes_per_second"]:
        share = facts["decode_share_of_bandwidth"]
        weights = facts["weight_bytes_per_token"]
        rows.append(
            ("bandwidth", f"decode uses {share:.0%} of {bandwidth / 1e9:.1f} GB/s, at {weights / 1e6:,.0f} MB a token")
        )
    return rows


def isa_rows(facts: dict[str, Any]) -> list[tuple[str, Any]]:
    rows = [("machine", f"{facts['cpu']}, {facts['threads']} threads"), ("tokens/s", f"{'prefill':>8} {'decode':>8}")]
    for isa, own in facts["isas"].items():
        speeds = f"{own['prefill_tokens_per_second']:8.1f} {own['decode_tokens_per_second']:8.1f}"
        rows.append((isa, speeds + ("  in use" if isa == facts["isa"] else "")))
    return rows


def _adapter(adapter: dict[str, Any]) -> str:
    revision = f" at {adapter['revision']}" if adapter["revision"] else ""
    format = f", in {adapter['quantize']}" if adapter["quantize"] else ""
    return f"LoRA of rank {adapter['rank']} on {adapter['base']}{revision}{format}"


def _count(count: int) -> str:
    return f"{count / 1e9:.2f} B" if count >= 1e9 else f"{count / 1e6:.1f} M" if count >= 1e6 else f"{count:,}"
