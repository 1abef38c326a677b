#!/usr/bin/env bash
# Makes .venv with everything that installs on this machine. It does nothing if .venv is up to date.
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=.venv/installed-from
wanted=$(cat .python-version pyproject.toml environment.yaml scripts/setup.sh | cksum)
[[ -f $stamp && $(cat $stamp) == "$wanted" ]] && exit 0

echo "Setting up .venv. This takes a few minutes, once."
version=$(cat .python-version)
is_that_version() { "$1" -c "import sys; sys.exit(f'{sys.version_info[0]}.{sys.version_info[1]}' != '$version')" 2>/dev/null; }
if ! is_that_version .venv/bin/python; then
  python=${PYTHON:-$(command -v "python$version" || echo python3)}
  if ! is_that_version "$python"; then
    echo "halotune needs Python $version, and $python is not that. Install it, or name it: PYTHON=/path/to/python $0" >&2
    exit 2
  fi
  if [[ -e .venv ]]; then
    echo ".venv was made with another Python than $version. Move or delete it, and run this again." >&2
    exit 2
  fi
  "$python" -m venv .venv
fi
sed -n 's/^ *- \(.*==.*\)$/\1/p' environment.yaml >.venv/pins.txt
install() { .venv/bin/python -m pip install --quiet --constraint .venv/pins.txt "$@"; }

install --editable '.[dev,metrics,quantization]'
if .venv/bin/python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "flash-attn is optional, and slow to build. To add it: .venv/bin/$(sed -n 's/^# *\(pip .*flash-attn.*\)/\1/p' environment.yaml)"
else
  export DS_ACCELERATOR=cpu
fi
install deepspeed || echo "DeepSpeed did not install. Everything but distributed=zero1, zero2 and zero3 works without it."
echo "$wanted" >$stamp
