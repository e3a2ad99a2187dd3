"""Granite's mean KL divergence from its bfloat16 self against its size, scored as llama-perplexity scores a peer."""

import argparse
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import GRANITE, print_machine

import moezoo

CHUNK, CHUNKS = 512, 16  # the second half of each is scored
FORMATS = ["int8", "int8:int8", "int6", "int5", "int4", "int4+int5", "int3+int5"]
# Technical notes that no model was trained on: some of this manual, as a release had it.
NOTES = [f"7dd5a00:docs/{page}.md" for page in ("architecture", "generation", "kernels", "serving", "large-models")]


class Point(NamedTuple):
    name: str
    megabytes: float
    divergence: float


def log_probabilities(model: Any, chunks: torch.Tensor) -> list[torch.Tensor]:
    return [model(ids[None], logits_to_keep=CHUNK // 2).logits[0, :-1].log_softmax(-1) for ids in chunks]


def score(name: str, model: Any, size: int, chunks: torch.Tensor, expected: list[torch.Tensor]) -> Point:
    pairs = list(zip(expected, log_probabilities(model, chunks), strict=True))
    divergences = torch.cat([(right.exp() * (right - ours)).sum(-1) for right, ours in pairs])
    agreement = torch.cat([right.argmax(-1) == ours.argmax(-1) for right, ours in pairs]).float().mean()
    error = divergences.std() / len(divergences) ** 0.5
    print(f"| {name} | {size / 1e6:.0f} | {divergences.mean():.4f} ± {error:.4f} | {agreement:.1%} |", flush=True)
    return Point(name, size / 1e6, float(divergences.mean()))


def draw(curves: dict[str, list[Point]], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for (label, points), colour in zip(curves.items(), ("#1f6fb5", "#d9822b", "#8f8f8f"), strict=True):
        points = sorted(points, key=lambda point: point.megabytes)
        axes.plot(
            [own.megabytes for own in points], [own.divergence for own in points], "o-", color=colour, label=label
        )
        for name, *place in (point for point in points if not point.name.startswith("--size")):
            axes.annotate(name, tuple(place), color=colour, fontsize=8, xytext=(5, 3), textcoords="offset points")
    axes.set(xlabel="MB of weights", ylabel="mean KL divergence", yscale="log", xmargin=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="of the weights, and after a colon the cache's")
    parser.add_argument("--fitted", type=Path, nargs="*", default=[], help="folders from convert --size")
    parser.add_argument("--peer", nargs=3, action="append", default=[], metavar=("NAME", "MB", "KL"), help="to draw")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--text", type=Path, help="by default, NOTES")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else subprocess.check_output(["git", "show", *NOTES], text=True)
    tokens = moezoo.load_tokenizer(options.model)(text)["input_ids"][: CHUNKS * CHUNK]
    if len(tokens) < CHUNKS * CHUNK:
        parser.error(f"the text has only {len(tokens)} tokens")
    chunks = torch.tensor(tokens).view(CHUNKS, CHUNK)
    print_machine()
    expected = log_probabilities(moezoo.from_pretrained(options.model), chunks)
    print("| Model | MB | Mean KL divergence | Same top token |")
    fitted, plain = [], []
    for folder in options.fitted:
        size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
        fitted.append(score(f"--size {size / 1e6:.0f}MB", moezoo.from_pretrained(folder), size, chunks, expected))
    for format in options.formats:
        weights, _, cache = format.partition(":")
        model = moezoo.from_pretrained(options.model, quantize=weights, cache_dtype=cache or "auto")
        point = score(format, model, model.get_memory_footprint(), chunks, expected)
        plain += [] if cache else [point]
    if options.plot:
        peers = [Point(name, float(size), float(divergence)) for name, size, divergence in options.peer]
        draw(
            {"moezoo, calibrated": fitted, "ik_llama.cpp, calibrated": peers, "moezoo, quantize=": plain}, options.plot
        )


if __name__ == "__main__":
    main()
