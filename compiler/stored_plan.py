"""Write the plan that a compiled model carries as JSON, and read it in any format that tomlm has written."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from pydantic import TypeAdapter, ValidationError

from tomlm.compiler.layers.branches import branch_validators
from tomlm.compiler.plan.base import Binding
from tomlm.compiler.plan.drafter import DrafterPlan
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.plan.tower import TowerPlan
from tomlm.core.contract.drafter import DRAFTER_PLAN
from tomlm.core.errors import TomlmError

_JSON_OBJECT = TypeAdapter(dict[str, Any])
_LAYERS = TypeAdapter(list[dict[str, dict[str, Any] | None]])


def write_plan(plan: Plan, drafter: DrafterPlan | None) -> str:
    if drafter is None:
        return plan.model_dump_json()
    return json.dumps(json.loads(plan.model_dump_json()) | {DRAFTER_PLAN: json.loads(drafter.model_dump_json())})


def read_plan(text: str) -> Plan:
    """The model's own plan, without any drafter's."""
    with _reading() as binding:
        stored = _JSON_OBJECT.validate_json(text)
        stored.pop(DRAFTER_PLAN, None)
        if stored.get("format") == 1:
            layers = _LAYERS.validate_python(stored.get("layers"))
            stored |= {"format": 2, "layers": [_upgrade_layer(layer) for layer in layers]}
        return Plan.model_validate(stored, context=binding)


def read_drafter_plan(text: str) -> DrafterPlan:
    with _reading() as binding:
        return DrafterPlan.model_validate(_JSON_OBJECT.validate_json(text).get(DRAFTER_PLAN), context=binding)


def read_tower_plan(text: str) -> TowerPlan:
    with _reading() as binding:
        return TowerPlan.model_validate(_JSON_OBJECT.validate_json(text), context=binding)


@contextlib.contextmanager
def _reading() -> Iterator[Binding]:
    """Give the context in which a stored plan is validated, and turn any fault in the plan into a `TomlmError`."""
    try:
        yield Binding(branch_validators=branch_validators())
    except ValidationError as error:
        reason = error.errors()[0]["msg"]
        raise TomlmError(f"The stored plan is not valid ({reason}). Compile the model again.") from None


def _upgrade_layer(layer: dict[str, dict[str, Any] | None]) -> dict[str, Any]:
    """Format 1 gave a layer one key for each kind of branch, which was null if the layer had no such branch."""
    shared = {name: table for name, table in layer.items() if name in ("layer", "position", "kv")}
    branches = {
        name: table | {"kind": name} for name, table in layer.items() if name not in shared and table is not None
    }
    return shared | {"branches": branches}
