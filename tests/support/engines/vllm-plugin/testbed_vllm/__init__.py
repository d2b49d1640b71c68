"""Entry points that vLLM calls once in each of its processes.

Imports are deferred because vLLM loads this module during its own import.
"""


def select_platform():
    return "testbed_vllm.cpu_platform.NoTritonCpuPlatform"


def apply_workarounds():
    from testbed_vllm import workarounds

    workarounds.apply()
