"""qexport's settings among slime's arguments, and the jobs that it cannot serve."""

import importlib.metadata
import json
import os
from argparse import Namespace
from pathlib import Path
from typing import Literal

from qexport.errors import InputError, UnsupportedError
from qexport.integrations.policy.options import PolicyOptions

# slime's patched Megatron reads the first in each forward pass, and that of its fork Miles both.
_OWN_QAT = ("OPEN_TRAINING_INT4_FAKE_QAT_FLAG", "OPEN_TRAINING_NVFP4_FAKE_QAT_FLAG")


class SlimeOptions(PolicyOptions, frozen=True):
    transport: Literal["auto", "cuda-ipc", "shared-memory", "broadcast", "slime"] = "auto"  # type: ignore[assignment]


def read_options(args: Namespace) -> SlimeOptions:
    """slime copies the keys of its `--custom-config-path` file into `args`."""
    given = vars(args)
    try:
        options = SlimeOptions.read(given.get("qexport"), "qexport")
    except InputError as error:
        raise InputError(f"In the file of --custom-config-path: {error}") from None
    options.require_max_calibration()
    for flag in _OWN_QAT:
        if os.environ.get(flag) == "1":
            raise UnsupportedError(
                f"With {flag}=1, slime's own QAT would quantize the experts once more. Take it out"
                " of the job's environment, and of Ray's --runtime-env-json."
            )
    packed, by_slime = options.layout != "folded", options.transport == "slime"
    refusals = {
        "slime's own transport takes only `layout: folded`, with --colocate. Otherwise leave"
        " `transport` out, and install SGLang 1.0.1.": by_slime and (packed or not args.colocate),
        "This SGLang is older than 1.0, and lacks the routes that qexport updates it by. Install"
        " SGLang 1.0.1, or set `transport: slime` and `layout: folded`, with --colocate.": (
            not by_slime and not given.get("rollout_external") and _sglang_is_old()
        ),
        "slime's own updater would write or send the unquantized weights. Leave out"
        " --update-weight-transport, --update-weight-mode and --release-train.": (
            given.get("update_weight_transport", "nccl") != "nccl"
            or given.get("update_weight_mode", "full") != "full"
            or given.get("release_train")
        ),
        "Transformer Engine would quantize the weights once more. Leave out --fp8-format, and"
        " choose a recipe such as fp8_block.": given.get("fp8"),
        "SGLang's draft model would not get the trained MTP layers. Leave out"
        " --enable-mtp-training or --sglang-speculative-algorithm.": (
            given.get("enable_mtp_training") and given.get("sglang_speculative_algorithm")
        ),
        "--save-hf would pack the weights in slime's own way, under the export's config. Leave it"
        " out: each checkpoint gets an export.": packed and given.get("save_hf"),
        "--check-weight-update-equal compares with the weights that SGLang started from, which"
        " the actor quantizes afresh. Leave it out.": given.get("check_weight_update_equal"),
    }
    for message, holds in refusals.items():
        if holds:
            raise UnsupportedError(message)
    if packed and not _is_packed(args.hf_checkpoint):
        raise InputError(
            f"SGLang starts from --hf-checkpoint, and {args.hf_checkpoint} is no packed export. Run"
            f" `{options.export_command()}`, and pass that folder's absolute path."
        )
    if not packed and _is_packed(args.hf_checkpoint):
        raise InputError(
            f"{args.hf_checkpoint} is quantized, so SGLang could not load folded weights. Pass the"
            " unquantized model as --hf-checkpoint, or set `layout` to that of this export."
        )
    return options


def _sglang_is_old() -> bool:
    try:
        version = importlib.metadata.version("sglang")
    except importlib.metadata.PackageNotFoundError:
        return False
    return version.startswith("0.") and not version.startswith("0.0.0")  # built without a tag


def _is_packed(folder: str) -> bool:
    config = Path(folder, "config.json")
    return config.is_file() and "quantization_config" in json.loads(config.read_bytes())
