"""For the workers that busrun starts in tests. An optimizer imports torch's compiler only to switch it off."""

import os
import sys
import types

# DistributedDataParallel does use it.
if "RANK" not in os.environ:
    sys.modules["torch._dynamo"] = types.SimpleNamespace(disable=lambda f, *_, **__: f, graph_break=int)
