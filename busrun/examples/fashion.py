"""An MLP learns Fashion-MNIST (Xiao, Rasul and Vollgraf 2017, MIT licence) from a folder of its IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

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
    def read(part: str) -> dict[str, torch.Tensor]:
        images = read_idx(Path(folder).expanduser(), f"{part}-images-idx3-ubyte")
        labels = read_idx(Path(folder).expanduser(), f"{part}-labels-idx1-ubyte")
        return {"image": images.float().div_(255).sub_(_MEAN).div_(_DEVIATION), "label": labels.long()}

    training = read("train")
    return {
        "train": {key: each[:-HELD_OUT] for key, each in training.items()},
        "val": {key: each[-HELD_OUT:].clone() for key, each in training.items()},
        "test": read("t10k"),
    }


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
