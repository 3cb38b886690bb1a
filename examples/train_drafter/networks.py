"""A small Qwen3, and a DSpark and an EAGLE-3 drafter for it, in plain JAX. Nothing here comes from tomlm.

Weights have the names and the configs have the keys of published checkpoints. Each function takes one text.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

Weights = dict[str, jax.Array]
Shapes = dict[str, tuple[int, ...]]

VOCAB, WIDTH, HEADS, HEAD_DIM, LAYERS, THETA = 128, 256, 4, 64, 4, 1000.0
TARGET_MLP, DRAFTER_MLP = 512, 256
TAPS = [1, 3]
"""The drafters read the target's residual stream after so many layers."""
BLOCK, MASK_ID, MARKOV_RANK = 6, 0, 32
"""DSpark drafts a block at once, from the newest token and then masks."""
EAGLE_STEPS = 3
"""EAGLE-3 drafts a token at a time, and is trained on this many in a row."""


def qwen3_config(layers: int, mlp: int) -> dict:
    return {
        "model_type": "qwen3",
        "vocab_size": VOCAB,
        "hidden_size": WIDTH,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 1,
        "head_dim": HEAD_DIM,
        "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
        "max_position_embeddings": 256,
    }


def layer_shapes(layer: str, mlp: int, attention_inputs: int = WIDTH) -> Shapes:
    shapes = {
        "input_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD_DIM, attention_inputs),
        "self_attn.k_proj": (HEAD_DIM, attention_inputs),
        "self_attn.v_proj": (HEAD_DIM, attention_inputs),
        "self_attn.q_norm": (HEAD_DIM,),
        "self_attn.k_norm": (HEAD_DIM,),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD_DIM),
        "post_attention_layernorm": (WIDTH,),
        "mlp.gate_proj": (mlp, WIDTH),
        "mlp.up_proj": (mlp, WIDTH),
        "mlp.down_proj": (WIDTH, mlp),
    }
    return {f"{layer}.{name}.weight": shape for name, shape in shapes.items()}


def initial_weights(shapes: Shapes) -> Weights:
    random = np.random.default_rng(0)

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if len(shape) == 1:
            return np.full(shape, name.endswith("weight"), np.float32)
        scale = 1.0 if name.endswith(("embed_tokens.weight", "markov_w1.weight")) else 0.5 * shape[1] ** -0.5
        return scale * random.standard_normal(shape, np.float32)

    return {name: jnp.asarray(draw(name, shape)) for name, shape in shapes.items()}


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"].T


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    gain = jnp.broadcast_to(weights[f"{name}.weight"], x.shape)
    return gain * x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def rope(x: jax.Array, positions: np.ndarray) -> jax.Array:
    angles = np.float32(positions[:, None, None] * THETA ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False))
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def attention(weights: Weights, layer: str, rows: jax.Array, positions: np.ndarray, sees: np.ndarray) -> jax.Array:
    """All rows give keys and values. The last `len(sees)` of them give queries too."""
    name, count = f"{layer}.self_attn", len(sees)
    queries = linear(weights, f"{name}.q_proj", rows[-count:]).reshape(count, HEADS, HEAD_DIM)
    queries = rope(norm(weights, f"{name}.q_norm", queries), positions[-count:])
    keys = rope(norm(weights, f"{name}.k_norm", linear(weights, f"{name}.k_proj", rows))[:, None], positions)
    scores = jnp.where(sees[:, None], queries @ keys[:, 0].T * HEAD_DIM**-0.5, -jnp.inf)
    mixed = jax.nn.softmax(scores) @ linear(weights, f"{name}.v_proj", rows)
    return linear(weights, f"{name}.o_proj", mixed.reshape(count, -1))


def mlp(weights: Weights, layer: str, x: jax.Array) -> jax.Array:
    x = norm(weights, f"{layer}.post_attention_layernorm", x)
    gate, up = linear(weights, f"{layer}.mlp.gate_proj", x), linear(weights, f"{layer}.mlp.up_proj", x)
    return linear(weights, f"{layer}.mlp.down_proj", jax.nn.silu(gate) * up)


TARGET_SHAPES = {
    "model.embed_tokens.weight": (VOCAB, WIDTH),
    **{name: shape for n in range(LAYERS) for name, shape in layer_shapes(f"model.layers.{n}", TARGET_MLP).items()},
    "model.norm.weight": (WIDTH,),
    "lm_head.weight": (VOCAB, WIDTH),
}


def run_target(weights: Weights, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The logits for the token after each one, and the taps."""
    streams = [weights["model.embed_tokens.weight"][ids]]
    for layer in (f"model.layers.{n}" for n in range(LAYERS)):
        normed = norm(weights, f"{layer}.input_layernorm", streams[-1])
        x = streams[-1] + attention(weights, layer, normed, np.arange(len(ids)), np.tri(len(ids), dtype=bool))
        streams.append(x + mlp(weights, layer, x))
    logits = linear(weights, "lm_head", norm(weights, "model.norm", streams[-1]))
    return logits, jnp.concatenate([streams[tap] for tap in TAPS], axis=-1)


def target_loss(weights: Weights, ids: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(run_target(weights, ids)[0][:-1], ids[1:]).mean()


def widened(weights: Weights, copies: int) -> tuple[dict, Weights]:
    """The config and weights of a target that computes the same, with so many copies of each unit of its MLPs."""
    wide = dict(weights)
    for name, matrix in weights.items():
        if "down_proj" in name:
            wide[name] = jnp.tile(matrix / copies, (1, copies))
        elif ".mlp." in name:
            wide[name] = jnp.tile(matrix, (copies, 1))
    return qwen3_config(LAYERS, copies * TARGET_MLP) | {"tie_word_embeddings": False}, wide


DSPARK_CONFIG = {
    "speculators_model_type": "dspark",
    "transformer_layer_config": qwen3_config(1, DRAFTER_MLP),
    "aux_hidden_state_layer_ids": TAPS,
    "block_size": BLOCK,
    "mask_token_id": MASK_ID,
    "markov_rank": MARKOV_RANK,
}
DSPARK_SHAPES = layer_shapes("layers.0", DRAFTER_MLP) | {
    "fc.weight": (WIDTH, len(TAPS) * WIDTH),
    "hidden_norm.weight": (WIDTH,),
    "norm.weight": (WIDTH,),
    "markov_head.markov_w1.weight": (VOCAB, MARKOV_RANK),
    "markov_head.markov_w2.weight": (VOCAB, MARKOV_RANK),
    "confidence_head.proj.weight": (1, WIDTH + MARKOV_RANK),
    "confidence_head.proj.bias": (1,),
}


def dspark_loss(target: Weights, weights: Weights, ids: jax.Array, taps: jax.Array, chances: jax.Array) -> jax.Array:
    """Draft a block from every third token. It sees the taps before that token, and all of itself."""
    anchors = np.repeat(np.arange(3, len(ids) - BLOCK + 1, 3), BLOCK)
    positions = anchors + np.arange(len(anchors)) % BLOCK
    sees = np.hstack([np.arange(len(ids)) < anchors[:, None], anchors == anchors[:, None]])

    context = norm(weights, "hidden_norm", linear(weights, "fc", taps))
    x = target["model.embed_tokens.weight"][jnp.where(positions == anchors, ids[positions], MASK_ID)]
    rows = jnp.concatenate([context, norm(weights, "layers.0.input_layernorm", x)])
    x += attention(weights, "layers.0", rows, np.concatenate([np.arange(len(ids)), positions]), sees)
    x = norm(weights, "norm", x + mlp(weights, "layers.0", x))

    # The row at a position drafts the next token. Only this low-rank bias tells it which token stands there.
    before = weights["markov_head.markov_w1.weight"][ids[positions]]
    logits = linear(target, "lm_head", x) + linear(weights, "markov_head.markov_w2", before)
    confidence = linear(weights, "confidence_head.proj", jnp.concatenate([x, before], axis=-1))[:, 0]
    confidence += weights["confidence_head.proj.bias"]
    agreement = jnp.minimum(jax.nn.softmax(jax.lax.stop_gradient(logits)), chances[positions]).sum(-1)
    losses = optax.softmax_cross_entropy(logits, chances[positions])
    losses += optax.sigmoid_binary_cross_entropy(confidence, agreement)
    # A later draft counts only if all the earlier ones are right.
    return jnp.average(losses, weights=np.float32(0.7 ** (positions - anchors)))


EAGLE3_CONFIG = {
    "speculators_model_type": "eagle3",
    "transformer_layer_config": qwen3_config(1, DRAFTER_MLP),
    "eagle_aux_hidden_state_layer_ids": TAPS,
}
EAGLE3_SHAPES = layer_shapes("layers.0", DRAFTER_MLP, attention_inputs=2 * WIDTH) | {
    "fc.weight": (WIDTH, len(TAPS) * WIDTH),
    "layers.0.hidden_norm.weight": (WIDTH,),
    "norm.weight": (WIDTH,),
}


def eagle3_loss(target: Weights, weights: Weights, ids: jax.Array, taps: jax.Array, chances: jax.Array) -> jax.Array:
    """Draft a few tokens from every position. The first reads the taps, and each later one the state before it."""
    count = len(ids) - EAGLE_STEPS
    x, rows, positions, losses = linear(weights, "fc", taps[:count]), [], [], []
    for step in range(EAGLE_STEPS):
        positions.append(np.arange(count) + 1 + step)
        embedding = norm(weights, "layers.0.input_layernorm", target["model.embed_tokens.weight"][ids[positions[-1]]])
        rows.append(jnp.concatenate([embedding, norm(weights, "layers.0.hidden_norm", x)], axis=-1))
        # A draft sees the rows that were made from taps, up to its own start, and then its own earlier steps.
        sees = np.hstack([np.tri(count, dtype=bool), *[np.eye(count, dtype=bool)] * step])
        x += attention(weights, "layers.0", jnp.concatenate(rows), np.concatenate(positions), sees)
        x += mlp(weights, "layers.0", x)
        logits = linear(target, "lm_head", norm(weights, "norm", x))
        losses.append(optax.softmax_cross_entropy(logits, chances[positions[-1]]))
    return jnp.stack(losses).mean()


DRAFTERS = {
    "dspark": (DSPARK_CONFIG, DSPARK_SHAPES, dspark_loss),
    "eagle3": (EAGLE3_CONFIG, EAGLE3_SHAPES, eagle3_loss),
}
