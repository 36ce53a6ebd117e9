"""Trains a small GPT with dropout and AdamW through the back end, and eagerly with three seeds.

The runs share their first weights and their batches, from a Markov chain, and differ in their dropout. The status is 0
if the back end's mean loss over the last steps lies between the lowest and the highest eager one. A fourth eager run
would do so only half the time, so the distance is printed too, in the eager runs' standard deviations.
"""

import argparse
import logging
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DROPOUT, RATE, LAST = 0.1, 3e-3, 20
EAGER_SEEDS, OUR_SEED = (1, 2, 3), 4


class Size(NamedTuple):
    layers: int
    heads: int
    width: int
    vocabulary: int
    batch: int
    length: int


SIZES = {"small": Size(4, 4, 128, 256, 32, 128), "tiny": Size(1, 2, 16, 16, 4, 8)}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.into = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Sequential(nn.Linear(width, width), nn.Dropout(DROPOUT))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(),
            nn.Linear(4 * width, width),
            nn.Dropout(DROPOUT),
        )

    def forward(self, x: Tensor) -> Any:
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in self.into(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=DROPOUT, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.tokens = nn.Embedding(size.vocabulary, size.width)
        self.places = nn.Parameter(torch.zeros(size.length, size.width))
        blocks = (Block(size) for _ in range(size.layers))
        head = nn.LayerNorm(size.width), nn.Linear(size.width, size.vocabulary)
        self.layers = nn.Sequential(nn.Dropout(DROPOUT), *blocks, *head)

    def forward(self, text: Tensor) -> Tensor:
        logits = self.layers(self.tokens(text[:, :-1]) + self.places)
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def batches(size: Size, steps: int) -> Tensor:
    chances = (4 * torch.randn(size.vocabulary, size.vocabulary)).softmax(-1)
    columns = [torch.randint(size.vocabulary, (steps * size.batch,))]
    for _ in range(size.length):
        columns.append(chances[columns[-1]].multinomial(1)[:, 0])
    return torch.stack(columns, -1).view(steps, size.batch, -1)


def train(name: str, size: Size, texts: Tensor, seed: int, wrap: Callable[[Any], Any]) -> float:
    torch.manual_seed(0)
    model = GPT(size).to(texts.device)
    weights = list(model.parameters())
    optimizer = torch.optim.AdamW(weights, RATE, foreach=True)
    loss_of, step = wrap(model), wrap(optimizer.step)
    clip = wrap(lambda: nn.utils.clip_grad_norm_(weights, 1.0))
    torch.manual_seed(seed)
    losses = []
    for text in texts:
        optimizer.zero_grad()
        loss = loss_of(text)
        loss.backward()
        clip()
        step()
        losses.append(loss.item())
    mean = statistics.fmean(losses[-LAST:])
    print(f"{name}, seed {seed}: {losses[0]:.4f} at first, {mean:.4f} over the last {LAST} steps", flush=True)
    return mean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "emulator"], default="cuda")
    parser.add_argument("--size", choices=SIZES, default="small", help="the emulator needs tiny")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--budget", type=float, default=10, help="seconds of search for each region")
    given = parser.parse_args()
    if given.steps < LAST:
        parser.error(f"--steps must be at least {LAST}")
    if given.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; try --device emulator --size tiny")
    # Without a fallback nothing is left to PyTorch, and the log only warns that updates copy their buffers.
    logging.getLogger("superopt").setLevel(logging.ERROR)
    options = {"device": given.device, "fallback": False, "tune": False, "budget": given.budget}

    torch.manual_seed(0)
    size = SIZES[given.size]
    texts = batches(size, given.steps).to("cuda" if given.device == "cuda" else "cpu")
    theirs = [train("eager", size, texts, seed, lambda function: function) for seed in EAGER_SEEDS]
    ours = train("superopt", size, texts, OUR_SEED, partial(torch.compile, backend="superopt", options=options))
    is_within = min(theirs) <= ours <= max(theirs)
    print(
        f"{ours:.4f} is {'within' if is_within else 'OUTSIDE'} the eager runs' {min(theirs):.4f} to {max(theirs):.4f}"
    )
    print(f"it is {(ours - statistics.fmean(theirs)) / statistics.stdev(theirs):+.1f} deviations from their mean")
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())
