"""Print the table. Arguments choose benchmarks by a word of their function's name."""

import contextlib
import io
import os
import platform
import sys
from collections.abc import Callable

import torch

from benchmarks import (
    adapters,
    checkpoints,
    console,
    control,
    federation,
    finding,
    going_back,
    history,
    loop,
    mirror,
    ranks,
    resuming,
    scale,
    throughput,
)

BENCHMARKS = (
    loop.empty_step,
    loop.mlp_step,
    loop.trainer_step,
    loop.step_noise,
    adapters.adapter_steps,
    adapters.adapter_checkpoints,
    adapters.lora_export,
    loop.launch,
    control.held_command,
    control.interrupt,
    control.status,
    control.command_during_transfer,
    control.command_beside_a_flood,
    throughput.metrics_throughput,
    throughput.values_throughput,
    throughput.weights_throughput,
    scale.fan_out,
    scale.wide_fan_out,
    history.long_history,
    history.wide_steps,
    scale.long_journal,
    console.dashboard_keys,
    ranks.ddp,
    resuming.checkpoint_stall,
    checkpoints.frozen_checkpoint,
    checkpoints.tiny_tensors_checkpoint,
    checkpoints.abort_memory,
    checkpoints.staging_memory,
    mirror.mirror_upload,
    going_back.rollback,
    going_back.recover_step,
    finding.found_state,
    resuming.exact_loading,
    resuming.resume_position,
    federation.federated_round,
    federation.federation_memory,
    federation.command_during_rounds,
    federation.huge_model,
    scale.soak,
)


def duration(seconds: float) -> str:
    return (
        f"{seconds * 1e6:.3g} µs"
        if seconds < 0.9995e-3
        else f"{seconds * 1e3:.3g} ms"
        if seconds < 0.9995
        else f"{seconds:.3g} s"
    )


UNITS: dict[str, Callable[[float], str]] = {
    "seconds": duration,
    "bytes": lambda count: f"{count / 1e6:.0f} MB" if count >= 1e6 else f"{count / 1e3:.0f} kB",
    "bytes/s": lambda count: f"{count / 1e6:.0f} MB/s",
    "values/s": lambda count: f"{count / 1e6:.2f} million a second",
    "records/s": lambda count: f"{count / 1e3:.0f}k records/s",
}


def main(words: list[str]) -> None:
    chosen = [each for each in BENCHMARKS if not words or any(word in each.__name__ for word in words)]
    if not chosen:
        sys.exit(f"No benchmark matches. There are: {', '.join(each.__name__ for each in BENCHMARKS)}")
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}\n"
    )
    print("| Work | busrun | Baseline | Its figure | Ratio | Target | Met |\n|---|---|---|---|---|---|---|")
    for benchmark in chosen:
        # busrun's notices would break the table up.
        with contextlib.redirect_stderr(io.StringIO()):
            rows = list(benchmark())
        for row in rows:
            ratio = f"{row.figure / row.baseline_figure:.2f}x"
            show = UNITS[row.unit]
            cells = (row.work, show(row.figure), row.baseline, show(row.baseline_figure), ratio, row.target)
            print(f"| {' | '.join(cells)} | {'yes' if row.met else 'NO'} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
