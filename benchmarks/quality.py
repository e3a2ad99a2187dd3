"""Mean KL divergence from transformers' float32 Granite, for our formats and llama.cpp's, on the same tokens."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean
from typing import Any

import torch
import transformers
from common import GRANITE, print_machine

import moezoo
from moezoo.harness.report import Quality
from moezoo.harness.speed import bytes_per_token
from moezoo.loaders.opening import open_checkpoint

CHUNK = 512
FORMATS = ["bfloat16", "bfloat16:int8", "int8", "int8:int8", "int6", "int5", "int4", "int3"]
FORMATS += ["int6+int6", "int5+int6", "int4+int6", "int4+int5", "int4+int4", "int3+int5"]


def load(model: str, format: str | Path) -> tuple[Any, float]:
    """Also the bytes that a token reads. A GGUF file's are counted as it stores them."""
    if isinstance(format, Path):
        loaded = moezoo.from_pretrained(format)
        stored = sum(entry.nbytes for entry in open_checkpoint(format).entries.values())
        return loaded, bytes_per_token(loaded) * stored / loaded.get_memory_footprint()
    weights, _, cache = format.partition(":")
    options = {"quantize" if "int" in weights else "dtype": weights}
    loaded = moezoo.from_pretrained(model, cache_dtype=cache or "auto", **options)
    return loaded, bytes_per_token(loaded)


def draw(points: dict[str | Path, tuple[float, float]], out: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for label, kind, colour, side in [("moezoo", str, "#1f6fb5", -1), ("GGUF", Path, "#8f8f8f", 1)]:
        own = sorted((*point, Path(name).stem) for name, point in points.items() if isinstance(name, kind))
        own = [point for point in own if "float" not in point[2] and ":" not in point[2]]
        best = [point for index, point in enumerate(own) if all(point[1] < other[1] for other in own[:index])]
        axes.plot(*list(zip(*best, strict=True))[:2], color=colour, label=label)
        for size, divergence, name in own:
            axes.plot(size, divergence, "o", color=colour)
            place = dict(
                xytext=(6 * side, 4 * side - 3), textcoords="offset points", ha="left" if side > 0 else "right"
            )
            axes.annotate(name, (size, divergence), color=colour, fontsize=8, **place)
    axes.set(xlabel="MB read a token", ylabel="mean KL divergence", yscale="log", xmargin=0.12)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(out, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="of the weights, and after a colon the cache's")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, quantised by llama.cpp")
    parser.add_argument("--plot", type=Path, help="draw the divergence against the bytes here")
    parser.add_argument("--text", type=Path, help="by default, pieces from all over Python's language reference")
    parser.add_argument("--chunks", type=int, default=16, help=f"of {CHUNK} tokens")
    options = parser.parse_args()
    text = options.text.read_text() if options.text else " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(options.model)(text)["input_ids"])
    if len(tokens) < options.chunks * CHUNK:
        parser.error(f"the text has only {len(tokens)} tokens")
    chunks = tokens.unfold(0, CHUNK, len(tokens) // options.chunks)[: options.chunks]

    print_machine()
    reference = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    expected = [reference(ids[None], use_cache=False).logits[0] for ids in chunks]
    del reference
    points = {}
    for format in options.formats + options.gguf:
        model, size = load(options.model, format)
        pairs = zip(chunks, expected, strict=True)
        results = [Quality.of(model(ids[None]).logits[0], right, ids) for ids, right in pairs]
        means = Quality(*map(mean, zip(*(vars(result).values() for result in results), strict=True)))
        points[format] = size / 1e6, means.mean_kl
        print(f"{Path(format).stem:14} {size / 1e6:.0f} MB a token, mean KL {means.mean_kl:.5f}: {means}", flush=True)
    if options.plot:
        draw(points, options.plot)


if __name__ == "__main__":
    main()
