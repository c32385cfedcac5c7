"""A causal transformer of one block, and LoRA adapters for it."""

import torch
from torch import nn
from torch.nn import functional

SYMBOLS, CONTEXT, WIDTH, HEADS, RANK = 96, 24, 32, 2, 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.symbols = nn.Embedding(SYMBOLS, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.attend, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.widen, self.narrow = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, SYMBOLS)
        for embedding in (self.symbols.weight, self.places):
            nn.init.normal_(embedding, std=0.1)

    def forward(self, symbols):
        state = self.symbols(symbols) + self.places
        heads = self.attend(self.norms[0](state)).unflatten(2, (3, HEADS, -1))
        seen = functional.scaled_dot_product_attention(
            *heads.permute(2, 0, 3, 1, 4), is_causal=True
        )
        state = state + self.merge(seen.transpose(1, 2).flatten(2))
        state = state + self.narrow(self.widen(self.norms[1](state)).relu())
        return self.head(self.norms[2](state)).transpose(1, 2)  # the loss wants classes second


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, RANK, bias=False)
        self.up = nn.Linear(RANK, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def with_adapters(model):
    model.requires_grad_(False)
    for name in ("attend", "widen", "narrow"):
        setattr(model, name, Adapted(getattr(model, name)))
    return model
