"""The quick start: a small byte-level transformer learns the Python language reference, which ships with Python."""

import math
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils.data import DataLoader, Dataset

import busrun

BYTES = 256


def train(
    width: int = 64, layers: int = 2, context: int = 64, epochs: int = 6, batch_size: int = 32, lr: float = 1e-2
) -> None:
    torch.manual_seed(0)
    device = best_device()
    loader = DataLoader(Windows(read_text()[0], context, jitter=True), batch_size, shuffle=True, drop_last=True)
    model = Transformer(width, layers, context).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, betas=(0.9, 0.99), weight_decay=0.1)
    # A warm-up, then a decay that does not depend on `epochs`, so that a completed run can be given more.
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 50, 1 / (1 + (step / 600) ** 3))
    )

    for _epoch in busrun.epochs(range(epochs)):
        for inputs, targets in busrun.batches(loader):
            loss = cross_entropy(model(inputs.to(device)).flatten(0, 1), targets.to(device).flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            busrun.log(loss=loss)


@torch.no_grad()
def evaluate(width: int = 64, layers: int = 2, context: int = 64) -> None:
    device = best_device()
    training_text, held_out_text = read_text()
    loader = DataLoader(Windows(held_out_text, context, jitter=False), batch_size=64)
    bigram = bigram_bits(training_text)
    model = Transformer(width, layers, context).to(device).eval()

    with busrun.attach(role="evaluator", follows="trainer", state={"model": model}) as run:
        for _step in run.evaluations():
            for inputs, targets in run.batches(loader):
                logits = model(inputs.to(device)).flatten(0, 1)
                nats = cross_entropy(logits, targets.to(device).flatten(), reduction="sum")
                run.mean("bits_per_byte", nats / math.log(2), targets.numel())
                run.mean("bigram", bigram[inputs, targets].sum(), targets.numel())


def best_device() -> torch.device:
    return (torch.accelerator.is_available() and torch.accelerator.current_accelerator()) or torch.device("cpu")


def read_text() -> tuple[torch.Tensor, torch.Tensor]:
    """The training text and the held-out text: every tenth paragraph."""
    # Topics repeat each other's paragraphs, which would leak the training text into the held-out.
    paragraphs = list(dict.fromkeys(each.strip("\n") for text in topics.values() for each in text.split("\n\n")))

    def join(held_out: bool) -> torch.Tensor:
        chosen = (each for index, each in enumerate(paragraphs) if (index % 10 == 0) == held_out)
        return torch.tensor(list("\n\n".join(chosen).encode()))

    return join(held_out=False), join(held_out=True)


def bigram_bits(text: torch.Tensor) -> torch.Tensor:
    """The baseline: the cost of each byte after each other byte, from smoothed counts."""
    counts = torch.bincount(text[:-1] * BYTES + text[1:], minlength=BYTES * BYTES).view(BYTES, BYTES) + 0.01
    return -(counts / counts.sum(1, keepdim=True)).log2()


class Windows(Dataset[tuple[torch.Tensor, torch.Tensor]]):
    def __init__(self, text: torch.Tensor, context: int, jitter: bool) -> None:
        self.text, self.context, self.jitter = text, context, jitter

    def __len__(self) -> int:
        return (len(self.text) - 1) // self.context - self.jitter

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        start = index * self.context + (int(torch.randint(self.context, ())) if self.jitter else 0)
        window = self.text[start : start + self.context + 1]
        return window[:-1], window[1:]


class Block(nn.Module):
    HEADS = 4

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_in = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = self.attention_in(hidden).unflatten(-1, (3, self.HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.attention_out(attended.transpose(1, 2).flatten(2))
        return torch.add(hidden, self.mlp(hidden))


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, context: int) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTES, width)
        self.positions = nn.Parameter(torch.randn(context, width) * 0.02)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, BYTES)
        nn.init.normal_(self.bytes.weight, std=0.02)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.blocks(self.bytes(inputs) + self.positions[: inputs.shape[1]]))
        return logits
