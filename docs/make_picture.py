"""Draws the README's picture from the tables of results.md: `python docs/make_picture.py`."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
# For each panel: its title, the table's first heading, the column, and each bar's label and row.
PANELS = [
    (
        "Peak memory to load a model on 4 ranks\n(fp32 copies of the model)",
        "Way of loading",
        1,
        {
            "transformers": "transformers' `from_pretrained` on each rank",
            "ours": "Our `from_pretrained`",
            "ours, LoRA": "Our `from_pretrained`, with LoRA",
        },
    ),
    (
        "Held-out loss with bf16 weights\n(% above fp32's)",
        "Pattern",
        3,
        {"no masters": "risky", "ours, MasterAdamW": "A", "ours, bf16 moments": "A, bf16 moments"},
    ),
    (
        "Time of a sharded step on 2 ranks\n(ratio to a hand-written loop)",
        "bf16",
        2,
        {
            "hand-written FSDP2": "hand-written `fully_shard`",
            "ModelParallelStrategy": "`ModelParallelStrategy`",
            "ours, with guards": "ours, B, fused AdamW",
        },
    ),
]


def figure_in(text, heading, row, column):
    table = text[text.index(f"\n| {heading} |") :]
    cells = table[table.index(f"\n| {row} |") :].split("|")[1:]
    return float(re.search(r"-?[\d.]+", cells[column]).group())


def main():
    text = (DOCS / "results.md").read_text(encoding="utf-8")
    figure, axes = plt.subplots(1, len(PANELS), figsize=(12, 2.3), layout="constrained")
    for panel, (title, heading, column, rows) in zip(axes, PANELS, strict=True):
        values = [figure_in(text, heading, row, column) for row in rows.values()]
        colors = ["#1f6fb2" if label.startswith("ours") else "#a0a6ad" for label in rows]
        panel.barh(list(rows), values, color=colors)
        for position, value in enumerate(values):
            panel.annotate(f"{value:.2f}", (max(value, 0), position), (4, 0), textcoords="offset points", va="center")
        panel.set_title(title, fontsize=10)
        panel.set(xticks=[], xlim=(0, 1.2 * max(values)))
        panel.invert_yaxis()
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel("Measured on CPUs, with small models. Lower is better.", fontsize=9)
    figure.savefig(DOCS / "results.png", dpi=110)


if __name__ == "__main__":
    main()
