"""What the process that ranks are forked from has imported."""

import gc
import os

import torch._dynamo
import torch.distributed.checkpoint
import torch.distributed.fsdp  # noqa: F401
import torchmetrics  # noqa: F401

import busrun.trainer.evaluator
import busrun.trainer.trainer  # noqa: F401
import tests.adapters.jobs
import tests.chaos.jobs
import tests.federation.jobs
import tests.ranks.jobs  # noqa: F401

# As in conftest.
os.fsync = os.fstat
# A collection in a forked process would copy every page of these.
gc.freeze()
