#!/bin/sh
# Runs a stage's script with a Python that has Reflectory, whether or not its environment is
# active: the one on PATH, else the workspace's .venv, else the one that ran `reflectory init`.
root=${DVC_ROOT:-.}
if command=$(command -v reflectory) && [ -x "${command%/*}/python" ]; then
    python=${command%/*}/python
elif [ -x "$root/.venv/bin/reflectory" ]; then
    python=$root/.venv/bin/python
elif [ -f "$root/.reflectory/python" ]; then
    python=$(cat "$root/.reflectory/python")
else
    python=python3
fi
script=$1
shift
exec "$python" -P -m reflectory.workspace.launch "stages/$script.py" "$@"
