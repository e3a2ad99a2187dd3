"""Draws the results of `engines.py --json`: chart.py RESULTS.json OUT.png"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

ENGINES = {"moezoo": "moezoo", "llama-bench": "ik_llama.cpp", "llama.cpp": "llama.cpp"}
COLOURS = ["#1f6fb5", "#6f6f6f", "#a8a8a8"]
LABELS = {"bfloat16": "bfloat16 / BF16", "int8": "int8 / Q8_0", "int4": "int4 / Q4_K_M"}

results = json.loads(Path(sys.argv[1]).read_text())
figure = Figure((9, 3.4), layout="constrained")
for axes, work in zip(figure.subplots(1, 2), ("prefill", "decode"), strict=True):
    for place, ((start, label), colour) in enumerate(zip(ENGINES.items(), COLOURS, strict=True)):
        best = [
            max((median(s[work]) for name, s in run.items() if name.startswith(start)), default=0)
            for run in results.values()
        ]
        bars = axes.bar([i + 0.27 * (place - 1) for i in range(len(best))], best, 0.25, color=colour, label=label)
        axes.bar_label(bars, fmt="%.0f", fontsize=9)
    axes.set_xticks(range(len(results)), [LABELS[format] for format in results])
    axes.set(title=f"Granite 3.1 1B, {work}", ylabel="tokens a second")
    axes.margins(y=0.1)
    axes.spines[["top", "right"]].set_visible(False)
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
figure.savefig(sys.argv[2], dpi=100)
