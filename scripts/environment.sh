# Sourced by the other scripts as: source environment.sh EXTRA "$@"
# Installs the package with that extra into .venv, unless --no-install is given.
# Leaves $root, $python, the array $launch (Python, under the module CUDA_STANDIN if that is set), and
# the remaining arguments in the array $arguments.
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
extra="$1"
shift
python="${PYTHON:-python3}"
install=true
arguments=()
for argument in "$@"; do
  if [ "$argument" = --no-install ]; then install=false; else arguments+=("$argument"); fi
done
if $install; then
  [ -x "$root/.venv/bin/pip" ] || "$python" -m venv "$root/.venv"
  python="$root/.venv/bin/python"
  stamp="$root/.venv/installed-$extra"
  if ! cmp -s "$root/pyproject.toml" "$stamp"; then
    echo "Installing torchgeowalk[$extra] into $root/.venv" >&2
    "$python" -m pip install --quiet "${TORCH:-torch==2.13.0}"
    "$python" -m pip install --quiet --editable "$root[$extra]"
    cp "$root/pyproject.toml" "$stamp"
  fi
fi
launch=("$python" ${CUDA_STANDIN:+"$CUDA_STANDIN"})
export PYTHONPATH="$root:$root/scripts${PYTHONPATH:+:$PYTHONPATH}"
