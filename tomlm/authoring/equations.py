"""What the authors' tools say about a plan's equations."""

from collections import defaultdict
from collections.abc import Iterator

from tomlm.authoring import patterns
from tomlm.compiler.layers.equations.functions.attend import Attend
from tomlm.compiler.layers.equations.functions.keys import Keep, Select
from tomlm.compiler.layers.equations.terms import show
from tomlm.compiler.layers.stages import graphs_by_stage
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.model import Plan


def describe_axes(plan: Plan) -> Iterator[str]:
    """A line for each equation, under a heading for the stages in which its block has the same axes."""
    alike: dict[tuple[tuple[str, str], ...], list[str]] = defaultdict(list)
    for stage, graphs in graphs_by_stage(plan).items():
        rows = tuple((label, show(graph.instructions[at].axes)) for graph in graphs for label, at in graph.equations)
        if rows:
            alike[rows].append(stage)
    for rows, stages in alike.items():
        yield f"{', '.join(patterns.compress(stages))}:"
        width = max(len(label) for label, _ in rows)
        yield from (f"  {label:{width}}  {axes}" for label, axes in rows)


def not_cleared(graph: Graph, agreeing: set[str]) -> list[str]:
    """The equations that may be wrong, in the order in which they run. One that agrees clears all that it reads."""
    cleared = {at for label, at in graph.equations if label in agreeing}
    for at in reversed(range(len(graph.instructions))):
        if at in cleared:
            cleared.update(graph.instructions[at].operands)
    return [label for label, at in sorted(graph.equations, key=lambda each: each[1]) if at not in cleared]


def read_by(graph: Graph, label: str) -> list[str]:
    """The equations whose values this one reads directly."""
    labels = {at: each for each, at in graph.equations}
    found = []
    reached = {operand for each, at in graph.equations if each == label for operand in graph.instructions[at].operands}
    for at in reversed(range(len(graph.instructions))):
        if at in reached and at in labels:
            found.append(labels[at])
        elif at in reached:
            reached.update(graph.instructions[at].operands)
    return found[::-1]


def out_of_reach(plan: Plan, tokens: int) -> dict[str, int]:
    """Each equation whose window, group or selection has no effect on so few tokens, and the length that it spans."""
    lengths = {}
    graphs = [graph for graphs in graphs_by_stage(plan).values() for graph in graphs]
    for operation in (instruction.operation for graph in graphs for instruction in graph.instructions):
        match operation:
            case Attend(label=label):
                length = max(operation.every, operation.window or 0)
            case Keep(label=label):
                length = operation.every
            case Select(label=label):
                length = operation.best.size * max(operation.every, operation.block.size if operation.block else 1)
            case _:
                continue
        if length >= tokens:
            lengths[label] = length
    return lengths
