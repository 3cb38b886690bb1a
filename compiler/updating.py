"""Match new tensors to the weights of a model that is compiled already."""

import functools

from tomlm.compiler.layers.blueprint import WeightRequest
from tomlm.compiler.layers.network import Network
from tomlm.compiler.plan.model import Plan
from tomlm.compiler.source import Source
from tomlm.compiler.spec.bind import bind
from tomlm.compiler.spec.lookup import find_spec
from tomlm.compiler.stored_plan import read_plan
from tomlm.compiler.weights.update import WeightUpdater
from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.weight_update import WeightUpdate
from tomlm.core.errors import TomlmError
from tomlm.core.formats.published import Packing
from tomlm.core.options import CompileOptions


def match_updates(compiled: CompiledSpec, source: Source, options: CompileOptions) -> dict[str, WeightUpdate]:
    """An update for each weight that `source` has tensors for. `options` are those that the model was loaded with."""
    (plan, requests), store = _plan_and_requests(compiled.plan), source.open()
    updater = WeightUpdater(requests, compiled.manifest.weights, options.quantize)
    if updater.has_own_names(store):
        return updater.from_params(store)
    if not source.config and options.spec is None:
        raise TomlmError(
            "An artifact does not keep its checkpoint's names. Give the tree of as_function, or a folder with a config."
        )
    bound = bind(find_spec(source.config, options.spec, source.folder), source.config)
    if _computation(bound.plan) != _computation(plan):
        raise TomlmError("The update's config describes another model than the one that is loaded. Load it instead.")
    return updater.from_checkpoint(store, source.as_stored(bound), Packing.of(source.config))


@functools.lru_cache(maxsize=1)
def _plan_and_requests(stored_plan: str) -> tuple[Plan, list[WeightRequest]]:
    """A stored plan and the weights that it asks for. They are kept, since a trainer updates one model many times."""
    plan = read_plan(stored_plan)
    return plan, Network.plain(plan).weight_requests()


def _computation(plan: Plan) -> Plan:
    """The plan, less what the tensors decide: which of them are shared."""
    untied = plan.model.model_copy(update={"tied_head": False})
    return plan.model_copy(update={"model": untied, "shared_weights": ()})
