"""Results as Markdown tables and as a plot."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

TITLES = {
    "decode": "Decode, batch 1",
    "prefill": "Prefill, 512 tokens",
    "decode_16": "Decode, batch 16",
    "decode_4096": "Decode at 4,096 tokens",
}
COLOURS = {"tomlm": "#1f6fb2", "llama.cpp": "#e0913a", "OpenVINO": "#5aa469", "transformers": "#9a9a9a"}
PEERS = ("llama.cpp", "OpenVINO")


def tables(results: dict[str, Any]) -> str:
    limits = results["limits"]
    parts = [f"Limits: {limits['gb_per_second']:.1f} GB/s, {limits['gflops']:.0f} GFLOP/s in float32."]
    for workload, title in TITLES.items():
        rows = []
        for model, format, case in _cases(results, "speed"):
            if workload not in case:
                continue
            race = case[workload]
            ours, peers = race["tomlm"]["median"], [name for name in PEERS if name in race]
            faster = max(peers, key=lambda name: race[name]["median"], default=None)
            row = [model, format, *(f"{race[name]['median']:.0f}" if name in race else "" for name in COLOURS)]
            row.append(f"{_ratio(race, faster):.2f}" if faster else "")
            if workload == "decode":
                gigabytes = case["weight_bytes"]["tomlm"] / 1e9
                row += [f"{ours * gigabytes:.1f}", f"{_ratio(race, 'memory') * gigabytes:.0%}"]
            rows.append(row)
        extra = ", GB/s, Of limit" if workload == "decode" else ""
        parts += _table(f"{title} (tok/s)", f"Model, Format, {', '.join(COLOURS)}, Ratio{extra}", rows)
    rows = [
        [model, format, name, f"{run['kl']:.5f}", f"{run['same_top']:.1%}", f"{run['weight_bytes'] / 1e6:.1f}"]
        for model, format, case in _cases(results, "quality")
        for name, run in case.items()
    ]
    parts += _table("Quality", "Model, Format, Engine, KL, Same top token, MB", rows)
    return "\n\n".join(parts)


def plot(results: dict[str, Any], path: Path) -> None:
    models, workloads = list(results["speed"]), list(TITLES)[:3]
    races = [case.get(workload, {}) for _, _, case in _cases(results, "speed") for workload in workloads]
    engines = [name for name in COLOURS if any(name in race for race in races)]
    width = 0.84 / len(engines)
    figure = Figure((10, 2.7 * len(models)), layout="constrained")
    for row, model in zip(figure.subplots(len(models), len(workloads), squeeze=False), models, strict=True):
        cases = results["speed"][model]
        for axes, workload in zip(row, workloads, strict=True):
            for index, name in enumerate(engines):
                rates = [case.get(workload, {}).get(name, {}).get("median", 0) for case in cases.values()]
                places = [place + width * (index - (len(engines) - 1) / 2) for place in range(len(cases))]
                bars = axes.bar(places, rates, width, color=COLOURS[name], label=name)
                axes.bar_label(bars, [f"{rate:.0f}" if rate else "" for rate in rates], fontsize=8)
            axes.set_xticks(range(len(cases)), list(cases))
            axes.set_title(f"{model}: {TITLES[workload].lower()}", fontsize=10)
            axes.spines[["top", "right"]].set_visible(False)
        row[0].set_ylabel("tokens a second")
    figure.legend(figure.axes[0].containers, engines, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=100)


def _ratio(race: dict[str, Any], rival: str) -> float:
    """Taken round by round, so that the machine's drift cancels."""
    pairs = zip(race["tomlm"]["runs"], race[rival]["runs"], strict=True)
    return statistics.median(ours / theirs for ours, theirs in pairs)


def _cases(results: dict[str, Any], part: str) -> Iterator[tuple[str, str, Any]]:
    return ((model, name, case) for model, cases in results.get(part, {}).items() for name, case in cases.items())


def _table(title: str, header: str, rows: list[list[str]]) -> list[str]:
    names = header.split(", ")
    lines = ["| " + " | ".join(row) + " |" for row in (names, ["---"] * len(names), *rows)]
    return [f"{title}\n\n" + "\n".join(lines)] if rows else []
