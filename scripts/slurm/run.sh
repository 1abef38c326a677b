#!/usr/bin/env bash
# The body of the sbatch scripts: trains, saves on SLURM's warning signal, and requeues the job.
set -uo pipefail

# Compute nodes often have no network. `python train.py mode=check prefetch=true ...` fetches what the run needs.
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python)}

# A requeued job resumes from its checkpoint, even if it was submitted with overwrite=true.
((${SLURM_RESTART_COUNT:-0} > 0)) && set -- "$@" overwrite=false

warned=0
srun --kill-on-bad-exit "$python" "${PROGRAM:-train.py}" "$@" &
step=$!
trap 'warned=1; kill -USR1 $step' USR1

# A signal ends `wait` early, so wait again until srun itself is gone.
while :; do
  wait $step
  status=$?
  kill -0 $step 2>/dev/null || break
done

# Status 75 means stopped and saved. Above 128, the signal came before training began, with nothing to save yet.
if ((status == 75 || (warned && status > 128))); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
