"""What torch's own pickles name."""

import torch
from torch import _weights_only_unpickler

FUNCTION_HOLDER = vars(torch._C)["_VariableFunctionsClass"]
NATIVE_FUNCTIONS = "torch._C._nn"
FUNCTION_MODULES = ("torch", NATIVE_FUNCTIONS, "torch.nn.functional")
REBUILD_FROM_TYPE = torch._tensor._rebuild_from_type_v2
WEIGHTS_ONLY = tuple(_weights_only_unpickler._get_allowed_globals().values())


FileWriter = torch.serialization._open_zipfile_writer_file
"""`torch.save` makes one with a path, which it opens in C++."""
