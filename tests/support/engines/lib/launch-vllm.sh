#!/usr/bin/env bash
# Installed as DIR/bin/vllm and DIR/bin/python: runs that program, set up for vLLM on the CPU.
dir=$(dirname "$(dirname "$(realpath "${BASH_SOURCE[0]}")")")

export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
export VLLM_CPU_OMP_THREADS_BIND=${VLLM_CPU_OMP_THREADS_BIND:-nobind}
export VLLM_CACHE_ROOT=${VLLM_CACHE_ROOT:-$dir/cache}
# Turns on the weight update routes. They ask for no key, so serve with --host 127.0.0.1.
export VLLM_SERVER_DEV_MODE=${VLLM_SERVER_DEV_MODE:-1}
export TESTBED_VLLM_KERNELS=$dir/kernels.so
# conda-forge's oneDNN needs a newer C++ runtime than the system's.
export LD_PRELOAD=$dir/onednn/lib/libstdc++.so.6${LD_PRELOAD:+:$LD_PRELOAD}

# Without cached bytecode, every server process spends some 20 s on its imports.
unset PYTHONDONTWRITEBYTECODE

exec "$dir/venv/bin/${0##*/}" "$@"
