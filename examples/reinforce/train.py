"""Reinforcement learning in one process: a small random model learns to count, from its own samples alone.

The engine samples, `as_function` gives the gradient, Optax takes the step, and `update_weights` closes the loop.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import tomlm

MODEL = Path(__file__).parent
VOCAB, SAMPLES, NEW_TOKENS, STEPS = 16, 4, 7, 60


def train() -> list[float]:
    """Return each step's mean reward."""
    apply, params = tomlm.as_function(MODEL, random_weights=True)
    optimizer = optax.adam(2e-3)

    def loss(params: optax.Params, ids: jax.Array, advantages: jax.Array) -> jax.Array:
        surprise = optax.softmax_cross_entropy_with_integer_labels(apply(params, ids)[:, :-1], ids[:, 1:])
        return (advantages * surprise).mean()

    @jax.jit
    def learn(params: optax.Params, state: optax.OptState, ids: jax.Array, advantages: jax.Array) -> tuple:
        updates, state = optimizer.update(jax.grad(loss)(params, ids, advantages), state)
        return optax.apply_updates(params, updates), state

    state, history = optimizer.init(params), []
    prompts = [[first] for first in range(VOCAB)]
    with tomlm.load(MODEL, random_weights=True) as model:
        for step in range(STEPS):
            seeds = [{"seed": step * VOCAB + first} for first in range(VOCAB)]
            rollouts = model.generate(prompts, per_prompt=seeds, n=SAMPLES, temperature=1, max_new_tokens=NEW_TOKENS)
            ids = np.array([rollout.prompt_ids + rollout.token_ids for rollout in rollouts])
            rewards = np.float32(ids[:, 1:] == (ids[:, :-1] + 1) % VOCAB)  # 1 for each token that counts on.
            params, state = learn(params, state, ids, jnp.asarray(rewards - rewards.mean()))
            model.update_weights(params)
            history.append(float(rewards.mean()))
    return history


if __name__ == "__main__":
    for step, reward in list(enumerate(train(), 1))[9::10]:
        print(f"Step {step}: the mean reward is {reward:.2f}")
