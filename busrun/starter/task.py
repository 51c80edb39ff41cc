"""The data and the model: tell five noisy spirals apart. Put your own here."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

CLASSES = 5


def make_data(count: int, seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (count,), generator=generator)
    radius = torch.rand(count, generator=generator)
    angle = 2 * torch.pi * (2 * radius + labels / CLASSES) + 0.25 * torch.randn(count, generator=generator)
    return TensorDataset(3 * radius[:, None] * torch.stack([angle.cos(), angle.sin()], 1), labels)


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, CLASSES))
