"""Trains a small language model with PyTorch.

python examples/train_lm/in_torch.py [RECIPE]
"""

import task
import torch
from task import HEADS, LAYERS, LENGTH, VOCABULARY, WIDTH
from torch import nn

import ferrule


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(*qkv, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=WIDTH**-0.5)

    def forward(self, tokens):
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions.weight)))


def loss_of(model, rows):
    rows = torch.from_numpy(rows).long()
    with torch.autocast("cpu", torch.bfloat16):
        logits = model(rows[:, :-1])
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), rows[:, 1:].flatten())


def train(recipe, steps=task.STEPS, seed=0):
    torch.manual_seed(seed)
    model = Model()
    if recipe is not None:
        ferrule.nn.convert(model, recipe, ignore=["head"])  # The one line that differs.
    optimizer = torch.optim.AdamW(model.parameters(), task.LEARNING_RATE, weight_decay=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, task.rates(steps).item)
    losses = []
    for rows in task.batches(steps, seed):
        loss = loss_of(model, rows)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, loss_of(model.eval(), task.HELD_OUT).item()


if __name__ == "__main__":
    task.main(train)
