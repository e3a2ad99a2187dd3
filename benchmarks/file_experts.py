"""A GGUF file with memory for half of it: the rate at which prefill and decode read it, beside the disk's own rate."""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import torch
from common import print_machine

import moezoo
from moezoo.harness.speed import random_prompt
from moezoo.loaders.files import Entry, File
from moezoo.loaders.gguf.direct import DirectReader
from moezoo.loaders.gguf.expert_cache import READERS
from moezoo.loaders.gguf.file_experts import FileExperts, StoredExperts
from moezoo.loaders.load import Storage
from moezoo.loaders.opening import open_checkpoint

PIECE, PIECES = 4 << 20, 100
NEW = 32


def disk_rate(file: File) -> float:
    """Of large reads at random places, past the page cache, with nothing else to do."""
    reader = DirectReader([file])
    pieces = [Entry("", torch.uint8, (PIECE,), file, random.randrange(file.size - PIECE)) for _ in range(PIECES)]
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(reader.read, pieces[: 2 * READERS]))  # each thread's buffer is touched
        start = time.perf_counter()
        list(pool.map(reader.read, pieces))
        return PIECE * PIECES / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--prompts", type=int, nargs="+", default=[64, 512])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_machine()
    print("| File | Work | Tokens/s | With enough memory | GB/s read | Disk, GB/s | Share | The same logits |")
    for path in options.files:
        rest = sum(map(Storage().private_bytes, StoredExperts(*open_checkpoint(path).plan()[:2], Storage()).rest))
        whole = moezoo.from_pretrained(path)
        model = moezoo.from_pretrained(path, expert_memory=(path.stat().st_size / 2 - rest) / 2**30)
        reader = next(module.cache.reader for module in model.modules() if isinstance(module, FileExperts))
        works = {f"Prefill of {count}": (count, 1) for count in options.prompts} | {"Decode": (1, NEW)}
        for work, (count, passes) in works.items():
            rounds, is_same = [], True
            for seed in range(options.repeats + 1):  # the first fills the cache
                ids = random_prompt(30000, count * passes, seed).split(count, 1)
                before, seconds, logits = reader.bytes_read, [], []
                for own in (model, whole):
                    cache, start = own.new_cache(), time.perf_counter()
                    logits.append(torch.cat([own(part, cache=cache, logits_to_keep=1).logits for part in ids]))
                    seconds.append(time.perf_counter() - start)
                is_same &= torch.equal(*logits)
                rate, disk = (reader.bytes_read - before) / seconds[0], disk_rate(File(path))
                rounds.append([*(count * passes / own for own in seconds), rate / 1e9, disk / 1e9, rate / disk])
            cells = " | ".join(f"{median(column):.3g}" for column in zip(*rounds[1:], strict=True))
            print(f"| {path.stem} | {work} | {cells} | {is_same} |", flush=True)


if __name__ == "__main__":
    main()
