"""Train a tiny transformer from a token cache, on the CPU.

python examples/train_tiny_model.py "$(mmbpe encode data/ -t tok)"
"""

import argparse
import itertools
import math
from typing import Any, cast

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import mmbpe

BLOCK_SIZE, BATCH_SIZE, WIDTH = 32, 16, 64


class TinyModel(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Embedding(BLOCK_SIZE, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
        self.head = nn.Linear(WIDTH, vocab_size)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(BLOCK_SIZE)
        embedded = self.tokens(inputs) + self.positions.weight
        logits: torch.Tensor = self.head(self.layer(embedded, mask, is_causal=True))
        return logits


def train(cache: mmbpe.TokenCache, steps: int) -> None:
    torch.manual_seed(0)
    # DataLoader takes anything with a length and items, though its annotation asks for a Dataset.
    dataset = cast("Dataset[Any]", mmbpe.BlockDataset(cache, block_size=BLOCK_SIZE))
    loader = DataLoader(dataset, batch_size=BATCH_SIZE, shuffle=True, num_workers=2)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    byte_lengths = torch.tensor(cache.token_byte_lengths)
    model = TinyModel(cache.vocab_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for step, (inputs, targets) in enumerate(itertools.islice(epochs, steps), start=1):
        loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if step == 1 or step % 10 == 0:
            targets = targets[targets >= 0]  # a loss mask leaves the others out
            bits = loss.item() * targets.numel() / math.log(2)
            bits_per_byte = bits / byte_lengths[targets].sum()
            print(f"step {step}: loss {loss.item():.3f}, {bits_per_byte:.3f} bits per byte")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train a tiny transformer from a token cache.")
    parser.add_argument("cache", help="the path that `mmbpe encode` printed")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    train(mmbpe.TokenCache.open(arguments.cache), arguments.steps)
