"""An MLP learns Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence) from a folder of its IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import busrun

DEBIAN_FOLDER = "/usr/share/datasets/fashion-mnist"
HELD_OUT = 5000
_MEAN, _DEVIATION = 0.2860, 0.3530
_HOW_TO_GET_IT = (
    "On Debian or Ubuntu, run `apt install dataset-fashion-mnist`. Elsewhere, put the four .gz files from "
    "https://github.com/zalandoresearch/fashion-mnist in a folder, and add --set settings.folder=PATH."
)


class Trainer(busrun.Trainer):
    def __init__(
        self, folder: str = DEBIAN_FOLDER, epochs: int = 30, batch_size: int = 64, lr: float = 0.01, decay: float = 0.9
    ) -> None:
        check_folder(folder)
        torch.manual_seed(0)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
        super().__init__(
            model=model,
            optimizer=optimizer,
            scheduler=torch.optim.lr_scheduler.ExponentialLR(optimizer, decay),
            loss=cross_entropy,
            data=lambda: {"train": read_splits(folder)["train"]},
            batch_size=batch_size,
            max_epochs=epochs,
        )


class Evaluator(busrun.Evaluator):
    """Reports `accuracy` on the test set, and `val_accuracy` on held-out training images for early stopping."""

    def __init__(self, folder: str = DEBIAN_FOLDER) -> None:
        check_folder(folder)
        super().__init__(
            model=mlp(),
            loss=cross_entropy,
            metrics=["accuracy"],
            data=lambda: {name: split for name, split in read_splits(folder).items() if name != "train"},
            split=["test", "val"],
            batch_size=1000,
        )


class Site(busrun.Trainer):
    """One of several that have divided the 60,000 training images among them."""

    def __init__(
        self,
        index: int,
        sites: int,
        folder: str = DEBIAN_FOLDER,
        split: Literal["even", "dirichlet"] = "even",
        alpha: float = 0.5,
        epochs: int = 1000,
        batch_size: int = 64,
        lr: float = 0.01,
    ) -> None:
        check_folder(folder)
        if not 0 <= index < sites or alpha <= 0:
            raise busrun.BusrunError(
                f"index is from 0 to sites - 1 and alpha above 0, not {index} of {sites} and {alpha}."
            )

        def own_part() -> dict[str, Any]:
            images, labels = read_part(folder, "train")
            rows = divide(labels, sites, alpha if split == "dirichlet" else None)[index]
            return {"train": as_split(images[rows], labels[rows])}

        torch.manual_seed(index)
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
        super().__init__(
            model=model,
            optimizer=optimizer,
            loss=cross_entropy,
            data=own_part,
            batch_size=batch_size,
            max_epochs=epochs,
        )


class TestEvaluator(busrun.Evaluator):
    """Reports `accuracy` on the test set alone, since the sites train on all other images."""

    def __init__(self, folder: str = DEBIAN_FOLDER) -> None:
        check_folder(folder)
        super().__init__(
            model=mlp(),
            loss=cross_entropy,
            metrics=["accuracy"],
            data=lambda: {"test": as_split(*read_part(folder, "t10k"))},
            batch_size=1000,
        )


def divide(labels: torch.Tensor, sites: int, alpha: float | None) -> list[torch.Tensor]:
    """Each site's rows. With `alpha`, each class is divided in proportions drawn from that Dirichlet distribution."""
    random = np.random.default_rng(0)
    order = random.permutation(len(labels))
    if alpha is None:
        return [torch.from_numpy(part) for part in np.array_split(order, sites)]
    classes = [order[labels.numpy()[order] == label] for label in labels.unique().tolist()]
    cuts = [(np.cumsum(random.dirichlet([alpha] * sites))[:-1] * len(rows)).astype(int) for rows in classes]
    return [torch.from_numpy(np.concatenate(parts)) for parts in zip(*map(np.split, classes, cuts), strict=True)]


def mlp() -> nn.Module:
    return nn.Sequential(
        *(nn.Flatten(), nn.Linear(784, 256), nn.ReLU()),
        *(nn.Linear(256, 128), nn.ReLU()),
        *(nn.Linear(128, 100), nn.ReLU()),
        nn.Linear(100, 10),
    )


def check_folder(folder: str) -> None:
    if not Path(folder).expanduser().is_dir():
        raise busrun.BusrunError(f"there is no folder {folder} with Fashion-MNIST in it. {_HOW_TO_GET_IT}")


def read_splits(folder: str) -> dict[str, dict[str, Any]]:
    training = as_split(*read_part(folder, "train"))
    return {
        "train": {key: each[:-HELD_OUT] for key, each in training.items()},
        "val": {key: each[-HELD_OUT:].clone() for key, each in training.items()},
        "test": as_split(*read_part(folder, "t10k")),
    }


def read_part(folder: str, part: str) -> tuple[torch.Tensor, torch.Tensor]:
    home = Path(folder).expanduser()
    return read_idx(home, f"{part}-images-idx3-ubyte"), read_idx(home, f"{part}-labels-idx1-ubyte")


def as_split(images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    return {"image": images.float().div_(255).sub_(_MEAN).div_(_DEVIATION), "label": labels.long()}


def read_idx(folder: Path, name: str) -> torch.Tensor:
    """From NAME.gz, as it is published, or from NAME."""
    path = folder / name if (folder / name).exists() else folder / f"{name}.gz"
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, dimensions = struct.unpack_from(">3sB", content)
        shape = struct.unpack_from(f">{dimensions}I", content, 4)
        start = 4 + 4 * dimensions
        if magic != b"\0\0\x08" or len(content) - start != math.prod(shape):
            raise ValueError("it is not a whole IDX file of bytes")
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=start).view(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise busrun.BusrunError(f"cannot read {path}: {cause}. {_HOW_TO_GET_IT}") from None
