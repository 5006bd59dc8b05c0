#!/bin/sh
# What make runs first:  sh setup.sh VENV GROUP     with GROUP one of core, plot and dev.
# It makes or mends the virtual environment. The checkout is run in place, so only the packages that it needs go in.
# TORCH_INDEX names the package index to take torch from, in place of the one that it would pick.
set -eu
venv=$1 group=$2 run=$1/bin/python
is_new_enough='import sys; sys.exit(sys.version_info < (3, 11))'

fail() { echo "error: $1" >&2; exit 2; }
has_pip() { "$run" -c "import pip" 2>/dev/null || "$run" -m ensurepip >/dev/null 2>&1; }

# Of an installation of ours that failed before any package went in
is_a_leftover() {
  ls -A "$venv" | grep -qE '^\.(core|plot|dev)\.txt$' &&
    ! ls "$venv"/lib/*/site-packages 2>/dev/null | grep -qvE '^(pip|setuptools|pkg_res|_?distutils|__pycache__)'
}

if ! { "$run" -c "$is_new_enough" 2>/dev/null && has_pip; }; then
  found=
  for python in ${PYTHON:-python3 python3.13 python3.12 python3.11 python3.14}; do
    if "$python" -c "import ensurepip; $is_new_enough" 2>/dev/null; then found=$python && break; fi
  done
  [ -n "$found" ] || fail "looplab needs Python 3.11 or later, with venv. On Ubuntu 22.04: sudo apt install python3.11-venv python3.11-dev"
  if [ -e "$venv/.made-by-looplab" ]; then
    rm -rf "$venv"
  elif [ -n "$(ls -A "$venv" 2>/dev/null)" ]; then
    is_a_leftover || fail "$venv has no working Python 3.11 or later, and we did not make it. Remove it, or run make with VENV=another"
    mv "$venv" "$venv.broken.$$"
  fi
  mkdir -p "$venv" && touch "$venv/.made-by-looplab"
  "$found" -m venv "$venv"
fi

install() { "$run" -m pip install -q --no-compile -c constraints.txt "$@"; }

if [ -n "${TORCH_INDEX:-}" ] && [ "$TORCH_INDEX" != "$(cat "$venv/.torch-index" 2>/dev/null)" ]; then
  echo "installing torch from TORCH_INDEX"
  rm -f "$venv/.core" "$venv/.plot" "$venv/.dev" # this torch may need other libraries
  install --no-deps --force-reinstall --index-url="$TORCH_INDEX" torch || fail "torch could not be installed from TORCH_INDEX"
  echo "$TORCH_INDEX" >"$venv/.torch-index"
fi
if [ "$venv/.$group" -nt pyproject.toml ] && [ "$venv/.$group" -nt constraints.txt ]; then exit 0; fi

"$run" - "$group" >"$venv/.$group.txt" <<'PYTHON'
import sys, tomllib
project = tomllib.load(open("pyproject.toml", "rb"))["project"]
groups = project["optional-dependencies"]
extras = sum(groups.values(), []) if sys.argv[1] == "dev" else groups.get(sys.argv[1], [])
print(*project["dependencies"], *(each for each in extras if "looplab" not in each), sep="\n")
PYTHON

echo "installing packages into $venv"
# PyPI's torch for Linux brings 3 GB of CUDA libraries
if [ -e "$venv/.torch-index" ]; then
  install --no-deps --index-url="$(cat "$venv/.torch-index")" torch # the same index, if constraints.txt has moved on
elif [ "$(uname)" = Linux ] && ! command -v nvidia-smi >/dev/null && [ ! -e /dev/nvidiactl ]; then
  install --no-deps --retries=0 --index-url="${TORCH_CPU_INDEX:-https://download.pytorch.org/whl/cpu}" torch 2>/dev/null ||
    echo "torch's CPU build can't be reached, so PyPI's larger one is used"
fi
install -r "$venv/.$group.txt"
"$run" -m compileall -qq -j0 -x '/tests?/' "$venv" || true # on all cores; pip would use one
touch "$venv/.$group"
