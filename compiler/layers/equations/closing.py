"""Turn the terms that a block's outputs read into a graph, and fuse the operations that can run as one."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from tomlm.compiler.layers.equations.operation import Fusable, Pick
from tomlm.compiler.layers.equations.terms import Term
from tomlm.compiler.plan.graph import Graph, Instruction
from tomlm.core.expressions import ExpressionError


def close(name: str, outputs: Mapping[str, Term], labels: Mapping[str, list[Term]], split: tuple[str, ...]) -> Graph:
    """`labels` has each equation's terms. One in a scan has two: within the loop, and then at every token."""
    _check_roles(_in_order(outputs.values()))
    _fuse(_in_order(outputs.values()))
    places = {term: place for place, term in enumerate(_in_order(outputs.values()))}
    instructions = (
        Instruction(
            operation=term.operation,
            operands=tuple(places[operand] for operand in term.operands),
            axes=term.axes,
            deferred=term.loop is not None,
        )
        for term in places
    )
    return Graph(
        name=name,
        instructions=tuple(instructions),
        outputs=tuple((key, places[term]) for key, term in outputs.items()),
        equations=tuple({label: places[term] for label in labels for term in labels[label] if term in places}.items()),
        split=split,
    )


def _in_order(outputs: Iterable[Term]) -> list[Term]:
    """Every term that the outputs read, each after its operands."""
    done: dict[Term, None] = {}
    pending = list(outputs)[::-1]
    while pending:
        waiting = [operand for operand in pending[-1].operands if operand not in done]
        if waiting:
            pending += waiting[::-1]
        else:
            done[pending.pop()] = None
    return list(done)


def _check_roles(terms: list[Term]) -> None:
    """Refuse a role that two different weights claim."""
    owners: dict[str, Term] = {}
    for term in terms:
        for role in term.operation.roles:
            if owners.setdefault(role, term) is not term:
                raise ExpressionError(
                    f"two weights have the role '{role}'. Give each its own equation, or name one with role='...'."
                )


def _fuse(terms: list[Term]) -> None:
    """Replace each fusable term by a pick from the operation that does the work of its whole group."""
    keys: dict[Term, Hashable] = {}
    groups: dict[Hashable, list[Term]] = defaultdict(list)
    for term in terms:
        if isinstance(term.operation, Fusable):
            first = term.operands[0]
            keys[term] = (type(term.operation), term.operation.fusion_key(first, keys.get(first)))
            groups[keys[term]].append(term)
    for group in groups.values():
        members = sorted(group, key=lambda term: term.rank)
        operations = [term.operation for term in members if isinstance(term.operation, Fusable)]
        operands = tuple(operand for term in members for operand in term.operands)
        whole = Term(Fusable.fused(operations), operands, (), True, None, members[0].rank)
        for result, term in enumerate(members):
            term.operation, term.operands = Pick(result=result), (whole,)
