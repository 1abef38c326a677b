#!/usr/bin/env bash
# Checks every attention path, precision and back end on this machine's GPUs, then times and profiles training, beside
# TRL if that is installed. It needs neither a network nor Hydra. With --tiny it rehearses on small models, on any
# machine. Its arguments go to scripts/gpu/speed.py.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-$([[ -x .venv/bin/python ]] && echo .venv/bin/python || echo python3)}
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 HF_DATASETS_DISABLE_PROGRESS_BARS=1

n_gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())')
if ((n_gpus == 0)) && [[ " $* " != *" --tiny "* ]]; then
  echo "No GPU is visible. To rehearse on the CPU: $0 --tiny" >&2
  exit 2
fi
scratch=$(mktemp -d)
export HALOTUNE_CACHE=$scratch/tokens
trap 'rm -rf "$scratch"' EXIT

# These checks spend their time compiling, so they run side by side. Nothing is timed until all have ended.
names=() jobs=() failed=()
start() {
  "$python" -m "${@:2}" >"$scratch/$1.log" 2>&1 &
  names+=("$1") jobs+=($!)
}
for kind in llama mistral gemma2 gpt_oss; do
  start "$kind" scripts.gpu.paths "$kind"
done
start backends torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node $((n_gpus ? n_gpus : 2)) \
  -m scripts.gpu.backends "$scratch"
start models scripts.gpu.synthetic "$scratch" "$@"
for i in "${!jobs[@]}"; do
  wait "${jobs[i]}" || failed+=("${names[i]}")
  cat "$scratch/${names[i]}.log"
done

"$python" -m scripts.gpu.speed "$scratch" "$@" || failed+=(speed)
if ((${#failed[@]})); then
  echo "FAILED after $SECONDS s: ${failed[*]}"
  exit 1
fi
echo "Every check passed, in $SECONDS s."
