#!/usr/bin/env bash
# Submits SFT, and a KTO or DPO job that starts from its result once it has succeeded.
#
#   SBATCH_GPUS_PER_NODE=8 scripts/slurm/sft_then_align.sh NAME kto model=llama7b 'datasets=[hh]' sft:n_epochs=2
#
# The runs are NAME-sft and NAME-kto. A setting that starts with sft: or align: goes to that job alone, and overrides
# the others. loss.*, hub.*, model.reference and humanline's settings go to the second job, and all the rest to both.
# Nothing is submitted until both have passed mode=check. JOB_SCRIPT names another sbatch script.
set -euo pipefail
(($# >= 3)) || { sed -n '2,8s/^# \{0,1\}//p' "$0" >&2; exit 2; }
name=$1 loss=$2
shift 2

script=${JOB_SCRIPT:-scripts/slurm/one_node.sbatch}
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python)}

sft=() align=()
for setting in "$@"; do
  if [[ $setting =~ ^\+*(loss\.|hub\.|model\.reference=|humanline=|log_epsilon_) ]]; then
    align+=("$setting")
  elif [[ ! $setting =~ ^(sft|align): ]]; then
    sft+=("$setting") align+=("$setting")
  fi
done
for setting in "$@"; do
  case $setting in
    sft:*) sft+=("${setting#sft:}") ;;
    align:*) align+=("${setting#align:}") ;;
  esac
done
sft+=(loss=sft "exp_name=$name-sft") align+=("loss=$loss" "exp_name=$name-$loss")

cache_dir='${cache_dir}' # Hydra resolves this, unless cache_dir is given below.
for setting in "${sft[@]}"; do
  [[ $setting =~ ^\+*cache_dir=(.*) ]] && cache_dir=${BASH_REMATCH[1]}
done

# The jobs run offline, so this also downloads what they need. The SFT model does not exist yet, so the second job
# is checked with the base model.
check() {
  echo "Checking the $1 job."
  "$python" train.py prefetch=true "${@:2}" mode=check >/dev/null && return
  echo "Nothing was submitted. To give a setting to one job alone, start it with sft: or align:." >&2
  exit 2
}
check sft "${sft[@]}"
check "$loss" "${align[@]}"

first=$(sbatch --parsable "$script" "${sft[@]}")
second=$(sbatch --parsable --dependency="afterok:${first%%;*}" --kill-on-invalid-dep=yes "$script" "${align[@]}" \
  "model.load_from=$cache_dir/$name-sft/FINAL")
echo "Submitted SFT as job $first, and $loss as job $second."
