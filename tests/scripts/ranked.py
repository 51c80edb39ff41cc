"""The ranks' training job as a script for torchrun. Tests shape it through $SETTINGS."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.ranks import jobs

settings = json.loads(os.environ.get("SETTINGS", "{}"))
dist.init_process_group("gloo")
rank = dist.get_rank()
print(f"rank {rank} has the arguments {sys.argv[1:]}")
# Only in the first process, so that a restart gets past them, and soon.
if Path(f"started-{rank}").exists():
    settings |= {"events": (), "jitter": 0}
if "blocks_in" in settings:
    settings["events"] = [*settings.get("events", ()), (0, settings.pop("blocks_in"), "block")]
Path(f"started-{rank}").touch()
torch.save(jobs.train(**settings), f"result-{rank}.pt")
dist.destroy_process_group()
