"""Refusing a start with which several processes would train apart, where the user means them to be one worker."""

import re
from pathlib import Path

import torch

from busrun.distributed.ranks import launched_ranks, slurm_task
from busrun.notices import say, warn
from busrun.protocol.errors import BusrunError
from busrun.worker.options import Options
from busrun.worker.worker import Worker


def check_process(options: Options) -> None:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        _check_is_alone(options)
    if options.launch.gpus and (seen := torch.accelerator.device_count()) < options.launch.gpus:
        warn(f"the config gives this worker {options.launch.gpus} GPU(s), but torch sees {seen}.")


def check_alike(worker: Worker) -> None:
    options = worker.options
    own = f"name={options.name!r}, role={options.role!r}, {'a' if options.bus else 'no'} bus"
    own += f", {'a' if options.checkpoint_directory() else 'no'} checkpoint directory"
    own += ", a mirror" if options.settings.mirror else ""
    for rank, other in enumerate(all_ranks := worker.ranks.gather("the start", own)):
        if other != all_ranks[0]:
            raise BusrunError(
                f"all ranks are one worker, and attach alike. Rank 0 has {all_ranks[0]}; rank {rank} has {other}."
            )


def _check_is_alone(options: Options) -> None:
    shares_a_place = (options.bus and not options.is_hosting) or options.settings.checkpoint_dir
    if launched_ranks() > 1 and shares_a_place:
        raise BusrunError(
            f"this process is one of {launched_ranks()} ranks, and has no process group. "
            "Call torch.distributed.init_process_group() before attach."
        )
    if not (task := slurm_task()) or options.is_guest or options.is_bare or options.launch.token:
        return
    # A sweep's or a federation's tasks are told apart by their number, which people count from 0 or from 1.
    numbers = re.findall(r"\d+", f"{options.name} {Path(options.settings.checkpoint_dir or '').name}")
    if not shares_a_place:
        say(f"this is task {task[0]} of srun's {task[1]}. They have no process group, so each is a run of its own.")
    elif {task[0], task[0] + 1}.isdisjoint(map(int, numbers)):
        raise BusrunError(
            f"this process is one of srun's {task[1]} tasks, and has no process group. To make them one worker, start "
            "them through torchrun, or call torch.distributed.init_process_group() first. To have them train apart, "
            f"give each a name with its number, such as BUSRUN_NAME={options.name}-$SLURM_PROCID."
        )
