"""Throughput against speed for each user. Further up and to the right is better."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tomlm.tools.bench.results import BenchRun


def draw(runs: Sequence[BenchRun], path: Path) -> None:
    figure = Figure(figsize=(7, 4.4), dpi=120, layout="constrained")
    axes = figure.subplots()
    lengths = [f"{run.input_tokens} in, {run.output_tokens} out" for run in runs]
    alike = len(set(lengths)) == 1
    for run, length, marker in zip(runs, lengths, itertools.cycle("os^Dv")):
        points = sorted(run.points, key=lambda point: point.concurrency)
        speeds = [point.tokens_per_second_per_user for point in points]
        throughputs = [point.output_tokens_per_second / run.devices for point in points]
        label = (run.label if alike else f"{run.label} ({length})").replace("$", r"\$")
        (line,) = axes.plot(speeds, throughputs, marker=marker, label=label)
        for point, place in zip(points, zip(speeds, throughputs, strict=True), strict=True):
            users = str(point.concurrency)
            axes.annotate(users, place, xytext=(5, 4), textcoords="offset points", color=line.get_color(), fontsize=8)
    title = "Points are labelled with the number of users"
    axes.set_title(f"Tokens a request: {lengths[0]}. {title}" if alike else title, fontsize=10, loc="left")
    axes.set_xlabel("Output tok/s for each user (1 / median time per output token)")
    axes.set_ylabel("Output tok/s for each device")
    axes.set_xlim(0, axes.get_xlim()[1] * 1.03)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    figure.savefig(path)
