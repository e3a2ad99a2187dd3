"""Where a decode step's time goes: Python, the serial share, a busy neighbour, and checking four tokens.

Give it converted folders, such as those that against_ik.py keeps.
"""

import argparse
import subprocess
import sys
from functools import partial
from statistics import median
from typing import Any

import numpy as np
from common import alternate, print_machine

import moezoo
from moezoo.harness.speed import bytes_per_token, random_prompt, seconds, time_generate
from moezoo.layers import MoE

STEPS, CHECKED, MANY_THREADS = 64, 4, 64


class Timed:
    """Stands in for the native call of the capture that ran last."""

    def __init__(self, model: Any, profiles: bool = False) -> None:
        self.calls = model.replayer.idle[-1].notes.calls
        (self.recording,) = self.calls
        self.run = self.recording.profile if profiles else partial(seconds, self.recording.play)
        self.results: list[Any] = []

    def __enter__(self) -> list[Any]:
        self.calls[0] = self
        return self.results

    def __exit__(self, *_: object) -> None:
        self.calls[0] = self.recording

    def play(self, _: object) -> None:
        self.results.append(self.run())


def decode(model: Any, **options: Any) -> Any:
    return time_generate(model, random_prompt(30000, 1), STEPS + 1, **options)


def python_time(model: Any) -> None:
    for name, options in dict(greedy={}, sampled=dict(do_sample=True, top_k=50, top_p=0.9)).items():
        with Timed(model) as native:
            steps = np.diff(decode(model, **options).times[1:])
        print(f"  {name}: {1e3 * median(steps):.1f} ms a step, {1e3 * median(steps - native[1:]):.2f} of them Python")


def serial_share(model: Any) -> None:
    """From one thread's times. The bound allows for parts of too few tasks, but not for memory or waking threads."""
    with Timed(model, profiles=True) as profiles:
        decode(model)
    shares, bounds = [], []
    for total, parts in profiles:
        tasks, times = parts.T
        serial = total - times.sum()
        shares.append(serial / total)
        bounds.append(total / (serial + (times * np.ceil(tasks / MANY_THREADS) / tasks.clip(1)).sum()))
    few = times[tasks < MANY_THREADS].sum() / total
    print(f"  serial {median(shares):.1%}, under {MANY_THREADS} tasks {few:.1%}: at most {median(bounds):.0f} times")


def beside_a_busy_process(model: Any) -> None:
    def beside() -> float:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return decode(model).decode_speed
            finally:
                busy.kill()

    alone, shared = alternate(dict(alone=lambda: decode(model).decode_speed, beside=beside), 5).values()
    print(f"  beside a busy process it keeps {median(shared) / median(alone):.0%}")


def bytes_read(model: Any, ids: Any, cache: Any) -> float:
    """One token's, and those of each further expert that these tokens choose."""
    extra = []

    def count(moe: MoE, _: Any, __: Any, routed: tuple) -> None:
        size = sum(part.nbytes for part in (*moe.experts.parameters(), *moe.experts.buffers())) / moe.experts.count
        extra.append((len(routed[0].unique()) - moe.router.top_k) * size)

    hooks = [m.router.register_forward_hook(partial(count, m)) for m in model.modules() if isinstance(m, MoE)]
    model(ids, cache=cache)
    for hook in hooks:
        hook.remove()
    return bytes_per_token(model) + sum(extra)


def checking_drafts(model: Any) -> None:
    """Both are native calls, on fresh tokens each time."""
    times = {}
    pieces = random_prompt(30000, 24 * CHECKED).split(CHECKED, 1)
    for count in (1, CHECKED) * 3:
        cache = model.new_cache()
        for ids in pieces[:3]:
            model(ids[:, :count], cache=cache)
        with Timed(model) as native:
            for ids in pieces[3:]:
                model(ids[:, :count], cache=cache)
        times.setdefault(count, []).extend(native)
    cache = model.new_cache()
    more_bytes = median([bytes_read(model, ids, cache) for ids in pieces][3:]) / bytes_per_token(model)
    more_time = median(times[CHECKED]) / median(times[1])
    print(f"  {CHECKED} tokens read {more_bytes:.2f} times as much in {more_time:.2f}: {more_time / more_bytes:.2f}")


if __name__ == "__main__":
    works = dict(python=python_time, serial=serial_share, busy=beside_a_busy_process, check=checking_drafts)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--works", nargs="+", choices=works, default=list(works))
    options = parser.parse_args()
    print_machine()
    for name in options.models:
        print(name, flush=True)
        model = moezoo.from_pretrained(name)
        for work in options.works:
            decode(model)
            works[work](model)
