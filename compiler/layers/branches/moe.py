"""A mixture of experts, whose work follows the experts that are chosen.

Every device sees every token and runs the experts that it holds, so no routing, however skewed, can drop a token.
"""

from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int
from pydantic import Field, model_validator

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchInputs, BranchKind, BranchModule, BranchResult, BranchSite, Surroundings
from tomlm.compiler.layers.dispatch import Dispatch
from tomlm.compiler.layers.equations.module import GraphModule
from tomlm.compiler.layers.equations.shorthand import expand
from tomlm.compiler.layers.linear import Linear, split
from tomlm.compiler.layers.lora import expert_update
from tomlm.compiler.layers.mlp import MLP_ROLES, Activation, Mlp, MlpModule
from tomlm.compiler.layers.step import StepContext
from tomlm.compiler.layers.weight import Part, Slot, Weight, vector
from tomlm.compiler.plan.base import Formula, Node, NormSlot, Size
from tomlm.compiler.plan.branch import BranchPlan

ROLES = MLP_ROLES | {
    "router": "The map to the router's logits.",
    "router_norm": "The router's own norm.",
    "selection_bias": "The bias that sways the choice.",
    "expert_gain": "One factor for each expert.",
    "latent_in": "The map to the experts' latent.",
    "latent_out": "The map back from it.",
    **{f"shared.{role}": meaning for role, meaning in MLP_ROLES.items()},
    "shared.output_gate": "The map to the gate's one number.",
}


class SharedExpert(Mlp):
    """A feed-forward network that every token takes, added to the routed sum."""

    output_gate: Formula | None = None
    """If set, the output is multiplied by this formula of `x`, a projection of the input to one number."""


class Router(Node):
    """Logits, scores, a choice of experts, and a weight for each one chosen."""

    norm: NormSlot = None
    """If set, the router reads the residual through this norm, not through the branch's `pre_norm`."""
    bias: bool = False
    """The router's map has a bias."""
    score: Formula = "softmax(x)"
    """A function's name, or a formula of the logits `x`."""
    selection_bias: Literal["none", "scores", "logits"] = "none"
    """What a learned bias is added to. It sways the choice, and not the weights."""
    groups: Size = 1
    """The experts form this many equal groups."""
    active_groups: Size = 1
    """Experts are chosen from this many of the best groups."""
    group_best: Size = 1
    """A group is ranked by the sum of this many of its best scores."""
    renormalize: bool = False
    """Divide the chosen scores by their sum plus `eps`."""
    eps: Annotated[float, Field(ge=0)] = 1e-20
    """Added to the sum that `renormalize` divides by."""
    scale: float = 1.0
    """Multiplies the weights."""
    expert_gain: bool = False
    """Each expert's weight is multiplied by a learned factor."""


class Moe(Mlp, BranchPlan):
    """A routed feed-forward branch. The keys of a dense one describe each expert."""

    experts: Annotated[int, Field(gt=0, le=2**14)]
    """The number of routed experts."""
    active: Size
    """The number of experts that each token is routed to."""
    weigh: Literal["output", "input"] = "output"
    """Which side of an expert its routing weight multiplies."""
    latent: Size | None = None
    """If set, the experts work at this width, between a map in and a map out."""
    router: Router | None = Router()
    """How experts are chosen. There is none if a block passes the choice: `moe(x, chosen, weights)`."""
    shared: SharedExpert | None = None
    """An expert that is always on."""

    @property
    def operand_widths(self) -> dict[str, int]:
        return {} if self.router else {"chosen": self.active, "weights": self.active}

    def traits(self) -> list[str]:
        return ["routed"]

    @model_validator(mode="after")
    def _choice_is_possible(self) -> "Moe":
        router = self.router
        if router is None:
            return self
        per_group, left_over = divmod(self.experts, router.groups)
        if left_over or router.active_groups > router.groups or (router.groups > 1 and router.group_best > per_group):
            raise ValueError(
                f"{self.experts} experts cannot form {router.groups} equal groups, with {router.active_groups} active "
                f"and each ranked by its best {router.group_best}."
            )
        if self.active > per_group * router.active_groups:
            raise ValueError(f"active is {self.active}, but only {per_group * router.active_groups} can be chosen.")
        return self


class RouterModule(nnx.Module):
    def __init__(self, plan: Router, moe: Moe, name: str, hidden: int):
        self.plan, self.active = plan, moe.active
        self.logits = Linear(hidden, Part(f"{name}.router", moe.experts), bias=self.plan.bias, exact=True)
        self.bias = None if self.plan.selection_bias == "none" else vector(f"{name}.selection_bias", moe.experts)

    def __call__(
        self, x: Float[Array, "tokens hidden"], step: StepContext
    ) -> tuple[Int[Array, "tokens active"], Float[Array, "tokens active"]]:
        """Return the experts that each token takes, and their weights."""
        plan = self.plan
        logits = self.logits(x, step)
        merit = scores = apply(plan.score, x=logits)
        if self.bias is not None:
            merit = (logits if plan.selection_bias == "logits" else scores) + self.bias.get_value()[None]
        if plan.active_groups < plan.groups:
            grouped = merit.reshape(merit.shape[0], plan.groups, -1)
            _, best = jax.lax.top_k(jax.lax.top_k(grouped, plan.group_best)[0].sum(-1), plan.active_groups)
            is_active = (best[:, None, :] == jnp.arange(plan.groups)[None, :, None]).any(-1, keepdims=True)
            merit = jnp.where(is_active, grouped, -jnp.inf).reshape(merit.shape)
        weights, chosen = jax.lax.top_k(merit, self.active)
        if self.bias is not None:  # It steers the choice, and is no part of the weights.
            weights = jnp.take_along_axis(scores, chosen, axis=-1)
        if plan.renormalize:
            weights /= weights.sum(-1, keepdims=True) + plan.eps
        return chosen, weights * plan.scale


class Experts(nnx.Module):
    """The routed experts. Rows are sorted by expert, so that each map is one grouped product."""

    def __init__(self, plan: Moe, site: BranchSite):
        name, inputs = site.name, plan.latent or site.hidden
        self.plan = plan
        self.activation = Activation(plan, name, site)
        routing: dict[str, Any] = {"experts": plan.experts, "active_experts": plan.active}
        up, down = self.activation.parts, (Part(f"{name}.down", inputs),)
        self.down_parts = down
        self.up = Weight(Slot("linear", up, inputs, **routing))
        self.down = Weight(Slot("linear", down, plan.width, input_units=plan.width, **routing))
        self.up_bias = Weight(Slot("bias", up, **routing)) if plan.bias else None
        self.down_bias = Weight(Slot("bias", down, **routing)) if plan.bias else None

    def __call__(
        self,
        x: Float[Array, "tokens width"],
        chosen: Int[Array, "tokens active"],
        weights: Float[Array, "tokens active"],
        step: StepContext,
    ) -> Float[Array, "tokens width"]:
        dispatch = Dispatch(chosen, self.plan.experts, step)
        tokens = dispatch.order // self.plan.active

        def adapted(y: Array, inputs: Array, parts: tuple[Part, ...], input_units: int = 0) -> Array:
            if parts[0].role not in step.adapters:
                return y
            experts, count = chosen.ravel()[dispatch.order], self.plan.experts
            updates = [expert_update(inputs, tokens, experts, part, input_units, count, step) for part in parts]
            return y + jnp.concatenate(updates, axis=-1)

        rows = x.astype(jnp.float32)[tokens]
        if self.plan.weigh == "input":
            rows *= weights.ravel()[dispatch.order, None]
        wide = adapted(dispatch.product(rows, self.up, self.up_bias), rows, self.activation.parts)
        inner = self.activation(split(wide, self.activation.parts, step), step)
        rows = dispatch.product(inner, self.down, self.down_bias, is_split=True)
        rows = dispatch.unsort(adapted(rows, inner, self.down_parts, self.plan.width))
        if self.plan.weigh == "output":
            rows *= weights[..., None]
        return step.devices.sum(rows.sum(1), "ep", "tp")


class MoeModule(BranchModule):
    def __init__(self, plan: Moe, site: BranchSite):
        super().__init__(plan, site)
        name, hidden = site.name, site.hidden
        self.router = RouterModule(plan.router, plan, name, hidden) if plan.router else None
        self.experts = Experts(plan, site)
        self.equations = _expand_routing(plan, site)
        self.shared = MlpModule(plan.shared, f"{name}.shared", site) if plan.shared else None
        self.shared_gate_formula = plan.shared.output_gate if plan.shared else None
        self.shared_gate = (
            Linear(hidden, Part(f"{name}.shared.output_gate", 1), exact=True) if self.shared_gate_formula else None
        )

    def __call__(self, inputs: BranchInputs, step: StepContext) -> BranchResult:
        x = inputs.normed

        def route(x: Array) -> tuple[Array, ...]:
            return inputs.operands if self.router is None else self.router(x, step)

        def run_experts(x: Array, chosen: Array, weights: Array) -> Array:
            return self.experts(x, chosen.astype(jnp.int32), weights.astype(jnp.float32), step)

        if self.equations is None:
            y = run_experts(x, *route(x))
        else:
            surroundings = Surroundings(callbacks={"route": route, "run_experts": run_experts})
            y = self.equations(step, {"x": x, "stream": inputs.residual}, (), surroundings).out
        if self.shared is not None:
            formula = self.shared_gate_formula
            gate = apply(formula, x=self.shared_gate(x, step)) if formula and self.shared_gate else 1.0
            y += gate * self.shared(x, step)
        return y, ()


def _expand_routing(plan: Moe, site: BranchSite) -> GraphModule | None:
    """The equations around the router and the experts, if the plan has a key that stands for some."""
    router = plan.router or Router()
    if not (plan.latent or router.norm or router.expert_gain):
        return None
    keys = {"router_norm": router.norm, "expert_gain": router.expert_gain}
    graph = expand("moe", site.name, plan, site.model, norm=router.norm, constants=keys)
    return GraphModule(graph, site.devices)


KIND = BranchKind("moe", {Moe: MoeModule}, ROLES, keys_with_operands={"router": None})
