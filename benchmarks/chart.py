"""Draws the results of `against_ik.py --json`: chart.py RESULTS.json OUT.png"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

COLOURS = {"moezoo": "#1f6fb5", "ik_llama.cpp": "#8f8f8f"}

results = json.loads(Path(sys.argv[1]).read_text())
figure = Figure((9, 3.6), layout="constrained")
for axes, work in zip(figure.subplots(1, 2, sharey=True), ("prefill", "decode"), strict=True):
    for place, (engine, colour) in enumerate(COLOURS.items()):
        speeds = [columns[work][place] for columns in results.values()]
        rows = [row + 0.4 * (place - 0.5) for row in range(len(speeds))]
        axes.bar_label(axes.barh(rows, speeds, 0.38, color=colour, label=engine), fmt="%.0f", fontsize=9, padding=2)
    axes.set_yticks(range(len(results)), list(results))
    axes.set(title=work.capitalize(), xlabel="tokens a second")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
axes.invert_yaxis()
figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
figure.savefig(sys.argv[2], dpi=100)
