"""What the index of a sharded checkpoint names. It is apart from `pickles`, since this import is slow."""

import torch
from torch.distributed.checkpoint import filesystem, metadata

StorageInfo = filesystem._StorageInfo
MAKERS = (torch.Size, torch.serialization._get_layout, metadata._MEM_FORMAT_ENCODING)
