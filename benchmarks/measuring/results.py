"""What speed.py has measured: as text, and in a JSON file.

Every figure is a list of the lower quartile, the median and the upper quartile over the rounds.
"""

import json
import platform
import re
import statistics
from importlib.metadata import PackageNotFoundError, version

PACKAGES = (
    "torch",
    "torchrl",
    "gymnasium",
    "stable-baselines3",
    "rsl-rl-lib",
    "jax",
    "sbx-rl",
    "rltools",
    "mkl",
)
RATIOS = {
    "ours_over_it": "ours is",
    "it_over_ours": "over ours",
    "product_gain": "a matrix multiplication gains",
}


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
        figures = {"rounds": len(own), "frames_per_second": quartiles(own)}
        if not name.startswith("ours"):
            figures["ours_over_it"] = ratios(rates["ours"], own)
        elif name != "ours":
            figures["it_over_ours"] = ratios(own, rates["ours"])
        if peaks and name != "simulator alone":
            figures["share_of_peak"] = ratios([rate * flops_per_frame for rate in own], peaks)
            figures["peak_gflops"] = quartiles(peak / 1e9 for peak in peaks)
        summary[name] = figures
    return summary


def show(summary):
    for name, figures in summary.items():
        low, median, high = figures["frames_per_second"]
        parts = [f"{median:>11,} ({low:,} to {high:,})"]
        for key, subject in RATIOS.items():
            if key in figures:
                low, median, high = figures[key]
                parts.append(f"{subject} {median:.2f}x ({low:.2f} to {high:.2f})")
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
    # Each list of quartiles goes on one line.
    text = re.sub(r"\[[-\d.,e\s]+\]", lambda match: str(json.loads(match[0])), text)
    path.write_text(text + "\n")
