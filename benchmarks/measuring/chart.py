"""Draws the results of speed.py as a bar chart."""

import json
import math

CAPTION = (
    "Frames per second: the median and the quartiles. In brackets, how many times as fast ours is "
    "as a peer, or a variant as plain ours."
)


def draw(path):
    """Draw the peers of speed.json into speed.png."""
    from matplotlib.figure import Figure

    if not path.exists():
        return
    rows = json.loads(path.read_text()).get("peers")
    if not rows:
        return
    half = math.ceil(len(rows) / 2)
    columns = [list(rows)[:half], list(rows)[half:]]
    heights = [[len(rows[title]) + 0.5 for title in column] for column in columns]
    height = 0.2 * max(map(sum, heights)) + 0.35 * half + 0.4
    figure = Figure(figsize=(12, height), layout="constrained")
    for side, titles, sizes in zip(figure.subfigures(1, 2), columns, heights, strict=True):
        if not titles:
            continue
        grid = side.subplots(len(titles), squeeze=False, height_ratios=sizes)
        for (axes,), title in zip(grid, titles, strict=True):
            draw_row(axes, title, rows[title])
    figure.supxlabel(CAPTION, fontsize=9)
    figure.savefig(path.with_suffix(".png"), dpi=100)


def draw_row(axes, title, summary):
    for place, (name, figures) in enumerate(summary.items()):
        low, median, high = figures["frames_per_second"]
        colour = "#d1495b" if name.startswith("ours") else "#8d99ae"
        whiskers = {"xerr": [[median - low], [high - median]], "error_kw": {"linewidth": 1}}
        axes.barh(name, median, color=colour, capsize=2, **whiskers)
        ratio = figures.get("ours_over_it") or figures.get("it_over_ours")
        label = f"  {median:,}"
        if ratio:
            label += f" ({ratio[1]:.2f}x)"
        axes.text(high, place, label, va="center", fontsize=8)
    if share := summary["ours"].get("share_of_peak"):
        axes.set_title(f"ours: {share[1]:.0%} of the matrix peak", fontsize=8, loc="right")
    highest = max(figures["frames_per_second"][2] for figures in summary.values())
    axes.set(xticks=[], xlim=(0, 1.35 * highest))
    axes.set_title(title, fontsize=10, loc="left")
    axes.tick_params(labelsize=8, length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
