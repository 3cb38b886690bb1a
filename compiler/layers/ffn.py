"""Dense feed-forward branches."""

from flax import nnx
from jaxtyping import Array, Float

from tomlm.compiler.expr.formulas import apply
from tomlm.compiler.layers.branch import BranchModule, Inputs
from tomlm.compiler.layers.linear import Linear
from tomlm.compiler.layers.norm import Normalizer
from tomlm.compiler.layers.step import Step
from tomlm.compiler.layers.weight import Part, vector
from tomlm.compiler.plan.base import Norm
from tomlm.compiler.plan.ffn import Ffn, Mlp, Side
from tomlm.core.kernels.operands import Pool


class Activation(nnx.Module):
    """What stands between the maps up and the map down."""

    def __init__(self, plan: Mlp, name: str):
        self.plan = plan
        self.parts = tuple(Part(f"{name}.{role}", plan.width, plan.width) for role in ("gate", "up")[not plan.gated :])
        self.learned = nnx.List([vector(f"{name}.{scalar}", 1) for scalar in plan.learned])

    def __call__(self, parts: list[Float[Array, "tokens width"]]) -> Float[Array, "tokens width"]:
        scalars = {name: each.get_value()[0] for name, each in zip(self.plan.learned, self.learned, strict=True)}
        act = apply(self.plan.activation, x=parts[0], **scalars)
        return apply(self.plan.glu, gate=parts[0], up=parts[1], act=act) if self.plan.gated else act


class MlpModule(nnx.Module):
    def __init__(self, plan: Mlp, name: str, hidden: int, inner_norm: Norm | None = None):
        self.activation = Activation(plan, name)
        self.up = Linear(hidden, *self.activation.parts, bias=plan.bias)
        self.inner_norm = Normalizer(inner_norm, f"{name}.inner_norm", plan.width, units=plan.width)
        self.down = Linear(plan.width, Part(f"{name}.down", hidden), bias=plan.bias, input_units=plan.width)

    def __call__(self, x: Float[Array, "tokens hidden"], step: Step) -> Float[Array, "tokens hidden"]:
        return self.down(self.inner_norm(self.activation(self.up.by_part(x, step)), step), step)


class Dense(BranchModule):
    def __init__(self, plan: Ffn, hidden: int):
        super().__init__(plan, "ffn", hidden)
        self.mlp = MlpModule(plan, "ffn", hidden, plan.inner_norm)

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        return self.mlp(inputs.normed, step), ()


class SideGate(BranchModule):
    def __init__(self, plan: Side, hidden: int, width: int):
        super().__init__(plan, "side", hidden)
        self.plan = plan
        self.gate = Linear(hidden, Part("side.gate", width))
        self.down = Linear(width, Part("side.down", hidden))

    def __call__(self, inputs: Inputs, step: Step) -> tuple[Float[Array, "tokens hidden"], Pool]:
        assert step.side_input is not None
        return self.down(apply(self.plan.activation, x=self.gate(inputs.normed, step)) * step.side_input, step), ()
