#!/bin/sh
# `make gpu`. It runs in .venv if there is one, and otherwise in the machine's own Python, with the
# wheels of `make gpu-wheels` unpacked into a temporary folder. Its arguments go to gpu_check.py.
set -eu
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD/src" PYTHONUNBUFFERED=1

if [ -x .venv/bin/python ]; then
    python=.venv/bin/python
elif [ -d .wheels ]; then
    python=${PYTHON:-python3}
    packages=$(mktemp -d)
    trap 'rm -rf "$packages"' EXIT
    "$python" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir \
        --disable-pip-version-check --root-user-action ignore --target "$packages" .wheels/*.whl
    export PYTHONPATH="$PYTHONPATH:$packages" HF_HUB_OFFLINE=1
else
    echo 'Error: Run `make install` first. If this machine has no network, run' \
        '`make gpu-wheels` on one that has, and bring its folder .wheels along.' >&2
    exit 1
fi
"$python" benchmarks/gpu_check.py "$@"
