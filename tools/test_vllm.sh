#!/bin/sh
# Tests against real vLLM servers, on the CPU.
set -eu
export REFLECTORY_TEST_VLLM=1

# vLLM's own wheel, without its gigabytes of CUDA libraries, and with stand-ins for its kernels.
version=$(python -c 'from reflectory.engine.vllm.installation import VERSION; print(VERSION)')
export REFLECTORY_VLLM="$PWD/.venv/vllm-$version"
pip() { "$REFLECTORY_VLLM/bin/python" -I -m pip --quiet "$@"; }
if [ ! -e "$REFLECTORY_VLLM/installed" ]; then
    python -m venv "$REFLECTORY_VLLM"
    pip install --no-compile --no-deps "vllm==$version"
    for_cuda='torch|pynv|flashinfer|tilelang|nvidia|nvtx|fastsafe|instanttensor|quack|tokenspeed|humming'
    sed -n 's/^Requires-Dist: //p' "$REFLECTORY_VLLM"/lib/*/site-packages/vllm-*.dist-info/METADATA \
        | grep -v 'extra ==' | grep -viE "^($for_cuda)" > "$REFLECTORY_VLLM/requirements.txt"
    grep '^torch==' constraints.txt >> "$REFLECTORY_VLLM/requirements.txt"
    pip install --no-compile --no-warn-conflicts --requirement "$REFLECTORY_VLLM/requirements.txt"
    pip uninstall --yes triton  # vLLM would try to use it
    touch "$REFLECTORY_VLLM/installed"
fi
pip install --no-deps tests/served/cpu_platform
pytest tests/served "$@"
