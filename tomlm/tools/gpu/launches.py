"""Read XLA's record of what a program asks the GPU to do, in order."""

import dataclasses
import re

THUNK = re.compile(r"^(?P<indent> *)\d+: k(?P<kind>\w+)", re.MULTILINE)
GRAPH = "CommandBuffer"
CONTAINERS = (GRAPH, "While", "Conditional", "Sequential", "DynamicSliceFusion", "AsyncStart", "AsyncDone")


@dataclasses.dataclass(frozen=True)
class Launches:
    total: int
    """Kernels, copies and collectives. A loop's body counts once, and so does each branch of a condition."""
    graphs: int
    outside_graphs: int
    """What the host must start by itself at every step."""

    @classmethod
    def read(cls, thunk_sequence: str) -> "Launches":
        thunks = [(match["indent"], match["kind"]) for match in THUNK.finditer(thunk_sequence)]
        outermost = [kind for indent, kind in thunks if not indent]
        graphs = outermost.count(GRAPH)
        return cls(sum(kind not in CONTAINERS for _, kind in thunks), graphs, len(outermost) - graphs)
