"""Reading sharded checkpoints. It is apart from `pickles`, since this import is slow."""

import torch
from torch.distributed.checkpoint import filesystem, metadata, state_dict_loader

StorageInfo = filesystem._StorageInfo
MAKERS = (torch.Size, torch.serialization._get_layout, metadata._MEM_FORMAT_ENCODING)


def load_alone(blanks: dict[str, torch.Tensor], reader: filesystem.FileSystemReader) -> None:
    """With no other rank. torch 2.6's `load` takes all that there are."""
    state_dict_loader._load_state_dict(blanks, reader, no_dist=True)
