"""The names under which values inside the forward pass can be read: hidden states, and the results of equations."""

from tomlm.compiler.layers.blueprint import layer_prefix
from tomlm.compiler.layers.equations.arrays import size_of
from tomlm.compiler.layers.equations.block import BlockBranch
from tomlm.compiler.plan.graph import Graph
from tomlm.compiler.plan.model import Plan


def block_state_names(plan: Plan, layer: int) -> list[str]:
    """The names of the residual stream after each block of a layer, such as `layers.3.attention`."""
    return [layer_prefix(layer) + "+".join(block) for block in plan.layers[layer].layer.blocks]


def hidden_state_names(plan: Plan) -> list[str]:
    """Every point at which the residual stream can be read: after the embedding, each block and each layer."""
    names = ["embedding"]
    for layer in range(len(plan.layers)):
        names += [*block_state_names(plan, layer), f"layers.{layer}"]
    return names


def graphs_by_stage(plan: Plan) -> dict[str, list[Graph]]:
    """The blocks of equations that lead to each stage: `embedding`, `layers.3.mamba`, `final_norm` and `logits`."""
    graphs = {"embedding": [plan.enter]}
    for index, layer in enumerate(plan.layers):
        for names in layer.layer.blocks:
            branches = (layer.branches[name] for name in names)
            graphs[f"layers.{index}.{'+'.join(names)}"] = [x.graph for x in branches if isinstance(x, BlockBranch)]
    graphs |= {"final_norm": [plan.leave], "logits": [plan.logits]}
    return {stage: [graph for graph in each if graph] for stage, each in graphs.items()}


def equation_prefix(stage: str) -> str:
    """How the names of a stage's equations start, as in `layers.3.mamba.dt` and `enter.table`."""
    return stage[: stage.rfind(".") + 1]


def equation_widths(plan: Plan) -> dict[str, int]:
    """The width of each equation that a step can output. Equations inside a loop are left out."""
    return {
        equation_prefix(stage) + label: size_of(graph.instructions[at].axes)
        for stage, graphs in graphs_by_stage(plan).items()
        for graph in graphs
        for label, at in graph.equations
        if stage != "logits" and not graph.instructions[at].deferred
    }
