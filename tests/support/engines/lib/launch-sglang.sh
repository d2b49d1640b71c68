#!/usr/bin/env bash
# Installed as DIR/bin/python: runs Python, set up for SGLang on the CPU.
dir=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")

export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export SGLANG_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export SGLANG_CACHE_DIR=${SGLANG_CACHE_DIR:-$dir/cache}
export SGLANG_USE_CPU_ENGINE=1

# Without cached bytecode, every server process spends some 20 s on its imports.
unset PYTHONDONTWRITEBYTECODE

exec "$dir/venv/bin/python" "$@"
