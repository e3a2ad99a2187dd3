"""Mean KL divergence from transformers' float32 Granite, for our formats and llama.cpp's, on the same tokens."""

import argparse
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean

import torch
import transformers
from common import GRANITE, print_machine

import moezoo
from moezoo.harness.report import Quality

CHUNK = 512
FORMATS = ["bfloat16", "bfloat16:int8", "int8", "int8:int8", "int5", "int4", "int4+int5"]


def llama_logits(path: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    from llama_cpp import Llama

    threads = torch.get_num_threads()
    llama = Llama(str(path), n_ctx=CHUNK, n_threads=threads, n_threads_batch=threads, logits_all=True, verbose=False)

    def logits(ids: torch.Tensor) -> torch.Tensor:
        llama.reset()
        llama.eval(ids.tolist())
        return torch.from_numpy(llama.scores[:CHUNK].copy())

    return logits


def our_logits(model: str, format: str) -> Callable[[torch.Tensor], torch.Tensor]:
    weights, _, cache = format.partition(":")
    options = {"quantize" if "int" in weights else "dtype": weights}
    loaded = moezoo.from_pretrained(model, cache_dtype=cache or "auto", **options)
    return lambda ids: loaded(ids[None]).logits[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--formats", nargs="*", default=FORMATS, help="of the weights, and after a colon the cache's")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="the same model, for llama-cpp-python")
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
    engines = [(f"moezoo {format}", our_logits, (options.model, format)) for format in options.formats]
    for name, make, arguments in engines + [(f"llama.cpp {path.stem}", llama_logits, (path,)) for path in options.gguf]:
        logits = make(*arguments)
        results = [Quality.of(logits(ids), right, ids) for ids, right in zip(chunks, expected, strict=True)]
        means = Quality(*map(mean, zip(*(vars(result).values() for result in results), strict=True)))
        print(f"{name:18} mean KL {means.mean_kl:.5f} over {chunks.numel()} tokens: {means}", flush=True)


if __name__ == "__main__":
    main()
