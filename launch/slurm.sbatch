#!/usr/bin/env bash
# Runs a job file under Slurm, and requeues itself until the work is done. hcrt must be on the PATH.
#
#   sbatch --ntasks 64 --time 4:00:00 launch/slurm.sbatch jobs.toml [options of hcrt run]
#
# HCRT_DIR names the run directory, which every machine that may run this script must see.
#SBATCH --job-name=hcrt
#SBATCH --requeue
#SBATCH --no-kill
#SBATCH --open-mode=append
set -u
# A job that outlasts an allocation and has no checkpoints would otherwise start over for ever.
most_requeues=${HCRT_REQUEUES:-20}

walltime=()
end=$(SLURM_TIME_FORMAT=%s squeue --noheader --jobs "$SLURM_JOB_ID" --format %e | head -n 1)
[[ $end =~ ^[0-9]+$ ]] && walltime=(--walltime $((end - $(date +%s))))

# At scancel or a preemption, Slurm may signal this shell alone. Pass that on, and leave what follows to Slurm.
trap 'most_requeues=0; kill -TERM $!' TERM
hcrt run --dir "${HCRT_DIR:-hcrt-runs/slurm-$SLURM_JOB_ID}" "${walltime[@]}" "$@" &
while wait $!; status=$?; kill -0 $! 2>/dev/null; do :; done # A trapped signal ends `wait` early.

if ((status == 3 && ${SLURM_RESTART_COUNT:-0} < most_requeues)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
