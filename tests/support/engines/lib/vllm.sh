# shellcheck shell=bash disable=SC2154
# Makes an installed vLLM wheel serve on the CPU. Source lib/install.sh first.

# vllm-kernels/common/memory.hpp depends on the memory layout of this exact release.
ONEDNN_VERSION=3.13.4
VLLM_SOURCES=(lib/vllm.sh lib/launch-vllm.sh vllm-kernels vllm-plugin/pyproject.toml)

require_build_tools() {
    local program
    for program in g++ curl micromamba; do
        command -v "$program" >/dev/null || fail "needs $program on PATH"
    done
    apt_install libnuma-dev
}

# build_kernels VERSION SHA256: compiles DIR/kernels.so from that source release, unless it is there.
build_kernels() {
    local inputs url
    inputs=$(cd "$here" && echo "$* $ONEDNN_VERSION ${TESTBED_ISA:-}" &&
        "$python" -m pip show torch | grep ^Version && find vllm-kernels -type f -exec sha256sum {} + | sort)
    [[ -f $dir/.kernels && $(<"$dir/.kernels") == "$inputs" ]] && return

    step "fetching oneDNN and the kernel sources"
    rm -rf "$dir/onednn" "$dir/.kernels"
    micromamba create --quiet --yes --prefix "$dir/onednn" --override-channels \
        --channel conda-forge --no-deps "onednn=$ONEDNN_VERSION=omp*" libstdcxx
    # "pip download" would run the source release's build backend, so take the link from pip's log.
    "$python" -m pip index versions --log "$build/index.log" vllm >/dev/null 2>&1
    url=$(grep -m1 -oE "(https?|file)://[^ ]*/vllm-$1\.tar\.gz" "$build/index.log") ||
        fail "pip's index lists no source release of vllm $1"
    curl --fail --silent --show-error --location --retry 3 --output "$build/sdist.tar.gz" "$url"
    sha256sum --check --quiet <<<"$2  $build/sdist.tar.gz"
    copy_to_build vllm-kernels
    tar -xzf "$build/sdist.tar.gz" -C "$build/vllm-kernels" --no-same-owner --strip-components=1 \
        "vllm-$1/csrc"

    step "compiling the kernels"
    bash "$build/vllm-kernels/build.sh" "$python" "$dir/onednn" "$dir/kernels.so"
    echo "$inputs" >"$dir/.kernels"
}

install_cpu_platform() {
    uv_install --no-deps --editable "$here/vllm-plugin"
    install -m 755 "$here/lib/launch-vllm.sh" "$dir/bin/vllm"
    install -m 755 "$here/lib/launch-vllm.sh" "$dir/bin/python"
}
