"""Train a tiny Flax model with an activation of its own, then run it in tomlm from model.toml.

python examples/flax_model/train.py
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import tomlm

SPEC = Path(__file__).with_name("model.toml")
CONFIG = {"vocab": 128, "width": 32, "depth": 2, "heads": 2, "context": 64}
TEXT = b"a model is a TOML file, and so is this one."


def activation(x):
    """Nothing in tomlm knows this function. The spec states it as a formula."""
    return x * (0.5 + 0.5 * x / jnp.sqrt(x * x + 1))


class Block(nnx.Module):
    def __init__(self, width, heads, rngs):
        self.heads = heads
        self.attention_norm = nnx.RMSNorm(width, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, use_bias=False, rngs=rngs)
        self.out = nnx.Linear(width, width, use_bias=False, rngs=rngs)
        self.mlp_norm = nnx.RMSNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).reshape(len(x), 3, self.heads, -1).swapaxes(0, 1)
        x += self.out(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))
        return x + self.down(activation(self.up(self.mlp_norm(x))))


class Network(nnx.Module):
    def __init__(self, vocab, width, depth, heads, context, rngs):
        self.tokens = nnx.Embed(vocab, width, rngs=rngs)
        self.positions = nnx.Embed(context, width, rngs=rngs)
        self.blocks = nnx.List([Block(width, heads, rngs) for _ in range(depth)])
        self.norm = nnx.RMSNorm(width, rngs=rngs)

    def __call__(self, ids):
        x = self.tokens(ids) + self.positions(jnp.arange(len(ids)))
        for block in self.blocks:
            x = block(x)
        return self.tokens.attend(self.norm(x))


def train(ids, steps=60):
    """The parameters, and the log-prob that Flax gives each token after the first."""
    graph, parameters = nnx.split(Network(**CONFIG, rngs=nnx.Rngs(0)))
    adam = optax.adam(3e-3)

    def loss(parameters):
        losses = optax.softmax_cross_entropy_with_integer_labels(nnx.merge(graph, parameters)(ids[:-1]), ids[1:])
        return losses.mean(), -losses

    @jax.jit
    def step(parameters, moments):
        gradients, logprobs = jax.grad(loss, has_aux=True)(parameters)
        updates, moments = adam.update(gradients, moments)
        return optax.apply_updates(parameters, updates), moments, logprobs

    moments = adam.init(parameters)
    for _ in range(steps):
        parameters, moments, _ = step(parameters, moments)
    return nnx.to_pure_dict(parameters), step(parameters, moments)[2]


def run(weights, expected):
    """`weights` is a tree of arrays, or a folder that Orbax wrote."""
    with tomlm.load(weights, config=CONFIG, spec=SPEC) as model:
        (done,) = model.generate([list(TEXT[:7])], max_new_tokens=len(TEXT) - 7, temperature=0, logprobs=True)
    np.testing.assert_allclose(done.prompt_logprobs + done.token_logprobs, expected, atol=1e-3)
    return bytes(done.prompt_ids + done.token_ids).decode()


if __name__ == "__main__":
    parameters, logprobs = train(jnp.array(list(TEXT)))
    print("From the pytree:", run(parameters, logprobs))

    with tempfile.TemporaryDirectory() as folder:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(folder, "weights"), parameters)
        print("From Orbax:     ", run(Path(folder, "weights"), logprobs))
