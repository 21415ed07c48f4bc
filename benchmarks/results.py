"""What speed.py has measured: as text, in a JSON file, and as a chart.

Every figure is a list of the lower quartile, the median and the upper quartile over the rounds.
"""

import json
import platform
import re
import statistics
from importlib.metadata import PackageNotFoundError, version

PACKAGES = (
    *("torch", "torchrl", "gymnasium", "stable-baselines3", "rsl-rl-lib", "jax"),
    *("sbx-rl", "rltools", "mkl"),
)
RATIOS = {"ours_over_it": "ours is", "it_over_ours": "over ours", "product_gain": "a product gains"}
CAPTION = (
    "Frames per second: the median and the quartiles. In brackets, how many times as fast ours is "
    "as a peer, or a variant as plain ours."
)


def installed(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def quartiles(values, digits=None):
    return [round(value, digits) for value in statistics.quantiles(values, method="inclusive")]


def ratios(above, below):
    """Taken within each round, which cancels most of a drift in the machine's speed."""
    return quartiles((a / b for a, b in zip(above, below, strict=True)), 3)


def summarize(rates, peaks, flops_per_frame):
    """The figures of each contender, from its rate and the core's FLOP/s in each round."""
    summary = {}
    for name, own in rates.items():
        figures = summary[name] = {"rounds": len(own), "frames_per_second": quartiles(own)}
        if not name.startswith("ours"):
            figures["ours_over_it"] = ratios(rates["ours"], own)
        elif name != "ours":
            figures["it_over_ours"] = ratios(own, rates["ours"])
        if peaks and name != "simulator alone":
            figures["share_of_peak"] = ratios([rate * flops_per_frame for rate in own], peaks)
            figures["peak_gflops"] = quartiles(peak / 1e9 for peak in peaks)
    return summary


def show(summary):
    for name, figures in summary.items():
        parts = ["{1:>11,} ({0:,} to {2:,})".format(*figures["frames_per_second"])]
        for key, subject in RATIOS.items():
            if key in figures:
                parts.append("{0} {2:.2f}x ({1:.2f} to {3:.2f})".format(subject, *figures[key]))
        if "share_of_peak" in figures:
            share, peak = figures["share_of_peak"][1], figures["peak_gflops"][1]
            parts.append(f"{share:.0%} of {peak} GFLOP/s")
        print(f"  {name:<26}{', '.join(parts)}")


def merge(path, device, table, title, summary, titles):
    """Put a row's contenders into the file. What it holds from another setting is dropped."""
    versions = {package: installed(package) for package in PACKAGES}
    setting = {"device": device, "machine": platform.machine(), "versions": versions}
    report = json.loads(path.read_text()) if path.exists() else setting
    if any(report.get(key) != value for key, value in setting.items()):
        print(f"  {path} was measured on another device or with other versions, so it starts anew.")
        report = setting
    rows = report.get(table, {})
    rows[title] = rows.get(title, {}) | summary
    report[table] = {each: rows[each] for each in titles if each in rows}
    text = json.dumps(report, indent=2)
    path.write_text(re.sub(r"\[[-\d.,e\s]+\]", lambda m: str(json.loads(m[0])), text) + "\n")


def draw(path):
    """Draw the peers of speed.json into speed.png."""
    from matplotlib.figure import Figure

    rows = json.loads(path.read_text()).get("peers") if path.exists() else None
    if not rows:
        return
    half = -(-len(rows) // 2)
    columns = [list(rows)[:half], list(rows)[half:]]
    heights = [[len(rows[title]) + 0.5 for title in column] for column in columns]
    height = 0.2 * max(map(sum, heights)) + 0.35 * half + 0.4
    figure = Figure(figsize=(12, height), layout="constrained")
    for side, titles, sizes in zip(figure.subfigures(1, 2), columns, heights, strict=True):
        grid = side.subplots(len(titles), squeeze=False, height_ratios=sizes) if titles else []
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
        label = f"  {median:,}" + (f" ({ratio[1]:.2f}x)" if ratio else "")
        axes.text(high, place, label, va="center", fontsize=8)
    if share := summary["ours"].get("share_of_peak"):
        axes.set_title(f"ours: {share[1]:.0%} of the matrix peak", fontsize=8, loc="right")
    highest = max(figures["frames_per_second"][2] for figures in summary.values())
    axes.set(xticks=[], xlim=(0, 1.35 * highest))
    axes.set_title(title, fontsize=10, loc="left")
    axes.tick_params(labelsize=8, length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.invert_yaxis()
