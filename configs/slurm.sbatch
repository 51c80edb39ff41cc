#!/usr/bin/env bash
# One trainer on several nodes, for as many time limits as it needs. Five minutes before each limit, the ranks write a
# checkpoint and the job is queued again. Submit it from a directory that all nodes share, with busrun on the PATH:
#
#     sbatch --gpus-per-node=4 configs/slurm.sbatch train.py --its --own --arguments
#
# Without GPUs, set RANKS_PER_NODE. To steer it from a login node: busrun status --bus runs/slurm-JOBID

#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id, and so its bus and its checkpoints.
export BUSRUN_BUS=${BUSRUN_BUS:-$PWD/runs/slurm-$SLURM_JOB_ID}
# After a SIGTERM, as when Slurm preempts the job, torchrun would give the ranks only 30 s. Slurm itself kills them
# after the site's KillWait, which is 30 s by default.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=3600
host=$(hostname)

busrun coordinator --bind 0.0.0.0:0 &
coordinator=$!
trap 'kill "$coordinator"; wait "$coordinator"' EXIT
before=$(busrun status --json --timeout 60)

# With cgroups, Slurm warns only its task, which is torchrun. That passes on the signals that it is told to handle.
# A node that fails before its ranks have joined ends the others, who would wait half an hour for it.
code=0
srun --ntasks-per-node=1 --kill-on-bad-exit sh -c 'exec torchrun --node-rank "$SLURM_NODEID" "$@"' torchrun \
    --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${RANKS_PER_NODE:-gpu}" \
    --master-addr "$host" --master-port $((20000 + SLURM_JOB_ID % 10000)) "$@" || code=$?

# Unchanged, it tells of the attempt before, and this one has failed before it came to `attach`.
after=$(busrun status --json)
if [ "$after" != "$before" ] && grep -q '"state": "preempted"' <<< "$after"; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
