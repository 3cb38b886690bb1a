"""The keys of a weight map: the role that each stored tensor can play. Maps are `[outputs, inputs]`."""

_BRANCH = {
    "pre_norm": "The norm on the input.",
    "post_norm": "The norm on the output.",
    "add_norm": "The norm after the add.",
}
_MLP = {"gate": "The gate map.", "up": "The up map.", "down": "The down map."}

ROLES: dict[str, dict[str, str]] = {
    "": {
        "embedding": "The token table.",
        "embedding_in": "The map from `embedding_width` to `hidden`.",
        "embedding_out": "The map from `hidden` to `embedding_width`.",
        "embedding_norm": "The norm on the embedding.",
        "positions": "The learned position table.",
        "side_table": "The second embedding, for all layers.",
        "side_projection": "The projection of the first embedding, for all layers.",
        "side_norm": "The norm on that projection.",
        "final_norm": "The norm after the last layer.",
        "head": "The map to the logits.",
    },
    "layer": {"sum_norm": "The norm on a sum of branches.", "gain": "The scalar on the layer's result."},
    "attention": _BRANCH
    | {
        "q": "The query map. In latent attention, each head's plain part and then its rotary part.",
        "k": "The key map.",
        "v": "The value map.",
        "gate": "The output gate's map.",
        "out": "The output map.",
        "q_norm": "The norm on queries.",
        "k_norm": "The norm on keys.",
        "v_norm": "The norm on values.",
        "inner_norm": "The norm before the output map.",
        "sinks": "One logit for each head.",
        "q_down": "The map to the query latent.",
        "q_latent_norm": "The norm on the query latent.",
        "kv_down": "The map to the key-value latent.",
        "k_rotary": "The map to the shared rotary key.",
        "kv_latent_norm": "The norm on the key-value latent.",
        "k_up": "The map from that latent to each head's plain key.",
        "v_up": "The map from that latent to each head's value.",
    },
    "recurrent": _BRANCH
    | {
        "q": "The map to queries, or to C.",
        "k": "The map to keys, or to B.",
        "v": "The map to values, or to u.",
        "gate": "The map to the output gate.",
        "step": "The map to each head's step, which sets its decay.",
        "strength": "The map to each head's write strength.",
        "conv_q": "The convolution's taps for `q`.",
        "conv_k": "The convolution's taps for `k`.",
        "conv_v": "The convolution's taps for `v`; in a `conv` mixer, the only ones.",
        "step_bias": "Added to the step.",
        "log_rate": "The log of each head's rate of decay (A).",
        "skip": "Each head's factor on its input (D).",
        "inner_norm": "The norm before the output map.",
        "out": "The output map.",
    },
    "ffn": _BRANCH | _MLP | {"inner_norm": "The norm before the down map."},
    "moe": _BRANCH
    | _MLP
    | {
        "router": "The map to the router's logits.",
        "router_norm": "The router's own norm.",
        "selection_bias": "The bias that sways the choice.",
        "expert_gain": "One factor for each expert.",
        "latent_in": "The map to the experts' latent.",
        "latent_out": "The map back from it.",
    },
    "moe.shared": _MLP | {"output_gate": "The map to the gate's one number."},
    "side": _BRANCH | {"gate": "The gate map.", "down": "The down map."},
}
