"""Softmax attention, grouped or latent. The two differ only in how they make queries, keys and values."""

from tomlm.compiler.layers.branch import BranchKind
from tomlm.compiler.layers.branches.attention.grouped import GroupedAttention, GroupedAttentionModule
from tomlm.compiler.layers.branches.attention.latent import LatentAttention, LatentAttentionModule

ROLES = {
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
    "distance_bias": "A bias for each bucket of distances and each head.",
    "q_down": "The map to the query latent.",
    "q_latent_norm": "The norm on the query latent.",
    "kv_down": "The map to the key-value latent.",
    "k_rotary": "The map to the shared rotary key.",
    "kv_latent_norm": "The norm on the key-value latent.",
    "k_up": "The map from that latent to each head's plain key.",
    "v_up": "The map from that latent to each head's value.",
}


KIND = BranchKind(
    "attention",
    {GroupedAttention: GroupedAttentionModule, LatentAttention: LatentAttentionModule},
    ROLES,
    mixes_tokens=True,
)
