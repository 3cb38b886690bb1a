"""Feed-forward branches, dense and routed."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from tomlm.compiler.plan.base import Branch, Formula, Node, NormSlot, Size, formula_of


class Mlp(Node):
    width: Size
    """The inner width."""
    gated: bool = True
    """`down(glu)` if true, and `down(activation(up))` if not."""
    learned: tuple[Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")], ...] = ()
    """Names of learned scalars that `activation` reads. Each is also a key of the weight map."""
    activation: Formula = "silu(x)"
    """A function's name, or a formula of `x`."""
    glu: Annotated[str, formula_of("gate", "up", "act")] = "act * up"
    """A formula of `gate`, `up`, and `act`, which is the activation of `gate`."""
    bias: bool = False
    """The maps have biases."""

    @model_validator(mode="after")
    def _glu_has_a_gate(self) -> Self:
        if not self.gated and self.glu != Mlp.model_fields["glu"].default:
            raise ValueError('glu needs gated = true. To undo an inherited one, write glu = "=null".')
        return self


class Ffn(Mlp, Branch):
    """A dense feed-forward branch."""

    inner_norm: NormSlot = None
    """A norm on the input of the down map."""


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
    """See `renormalize`."""
    scale: float = 1.0
    """Multiplies the weights."""
    expert_gain: bool = False
    """Each expert's weight is multiplied by a learned factor."""


class Moe(Mlp, Branch):
    """A routed feed-forward branch. The keys of a dense one describe each expert."""

    experts: Annotated[int, Field(gt=0, le=2**14)]
    """How many there are."""
    active: Size
    """How many each token takes."""
    weigh: Literal["output", "input"] = "output"
    """Which side of an expert its routing weight multiplies."""
    latent: Size | None = None
    """If set, the experts work at this width, between a map in and a map out."""
    router: Router = Router()
    """How experts are chosen."""
    shared: SharedExpert | None = None
    """An expert that is always on."""

    @model_validator(mode="after")
    def _choice_is_possible(self) -> Self:
        router = self.router
        per_group, left_over = divmod(self.experts, router.groups)
        if left_over or router.active_groups > router.groups or (router.groups > 1 and router.group_best > per_group):
            raise ValueError(
                f"{self.experts} experts cannot form {router.groups} equal groups, with {router.active_groups} active "
                f"and each ranked by its best {router.group_best}."
            )
        if self.active > per_group * router.active_groups:
            raise ValueError(f"active is {self.active}, but only {per_group * router.active_groups} can be chosen.")
        return self


class Side(Branch):
    """`down(activation(gate(x)) * s)`, where `s` is this layer's slice of `model.side_input`."""

    activation: Formula = "silu(x)"
    """A function's name, or a formula of `x`."""
