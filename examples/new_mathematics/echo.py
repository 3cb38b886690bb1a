"""Echo, an invented architecture. Run this file to record its golden, echo.json."""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn

from tomlm.authoring import record_golden

CONFIG = {"model_type": "echo", "vocab_size": 128, "hidden_size": 32, "num_layers": 2, "num_heads": 4, "head_dim": 8}


class Memory(nn.Module):
    """Each head files a token's value under what changed since the last token. Then the heads blend their answers."""

    def __init__(self, hidden, heads, width):
        super().__init__()
        self.norm = nn.RMSNorm(hidden, eps=1e-6)
        self.q, self.k, self.v = (nn.Linear(hidden, heads * width, bias=False) for _ in range(3))
        self.keep = nn.Linear(hidden, heads)
        self.blend = nn.Parameter(torch.eye(heads))
        self.out = nn.Linear(heads * width, hidden, bias=False)

    def forward(self, stream):
        x = self.norm(stream)  # [tokens, hidden]
        change = x - nn.functional.pad(x, (0, 0, 1, -1))
        q, k, v = (y.unflatten(1, (len(self.blend), -1)) for y in (self.q(x), self.k(change), self.v(x)))
        keep = self.keep(change).sigmoid()
        memory, answers = torch.zeros(()), []
        for t in range(len(x)):
            memory = keep[t, :, None, None] * memory + k[t].softmax(-1)[:, :, None] * v[t, :, None, :]
            answers.append(torch.einsum("hd,hde->he", q[t], memory))
        return stream + self.out((self.blend @ torch.stack(answers)).tanh().flatten(1))


def build():
    vocab, hidden = CONFIG["vocab_size"], CONFIG["hidden_size"]
    layers = [Memory(hidden, CONFIG["num_heads"], CONFIG["head_dim"]) for _ in range(CONFIG["num_layers"])]
    model = nn.Sequential()
    model.embedding = nn.Embedding(vocab, hidden)
    model.layers = nn.Sequential(*layers)
    model.norm = nn.RMSNorm(hidden, eps=1e-6)
    model.head = nn.Linear(hidden, vocab, bias=False)
    return model.requires_grad_(False)


def load(folder):
    model = build()
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return lambda ids: model(torch.tensor(ids)).numpy()


if __name__ == "__main__":
    tensors = {
        name: (tuple(weight.shape), 1.0 if "norm" in name else 0.0, weight.shape[-1] ** -0.5)
        for name, weight in build().state_dict().items()
    }
    record_golden(CONFIG, tensors, load, reference="echo.py").write(Path(__file__).with_suffix(".json"))
