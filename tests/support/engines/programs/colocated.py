"""Usage: colocated FOLDER ARGUMENTS EXPORT

Sends a saved export to a `vllm.LLM`, in this process or in a Ray actor. Writes what
happened to FOLDER/result.
"""

import json
import os
import sys
from pathlib import Path

from held_llm import LLM
from results import hand_back
from saved_export import send

import qexport
from qexport.engines.vllm import control
from qexport.wire.checkpoint import read_plan
from qexport.worker.vllm import LABEL_METHOD

folder, arguments, saved = Path(sys.argv[1]), json.loads(sys.argv[2]), Path(sys.argv[3])
prompt = arguments.pop("prompt")
control.has_encoder = lambda plan: True


def exercise(engine, call):
    found = {"before": call("logprobs", prompt)}
    with qexport.connect("vllm", engine) as sender:
        call("begin_a_request", prompt)
        try:
            found["busy"] = str(send(saved, sender))
        except qexport.UnsupportedError as error:
            found["busy"] = str(error)
        call("end_requests")
        call("sleep", 1)
        try:
            with sender.comparing(read_plan(saved), 60, {}):
                found["verify"] = "it was read"
        except qexport.UnsupportedError as error:
            found["verify"] = str(error)
        call("cache_an_image")
        found["images"] = [call("cached_images")]
        found["notes"] = send(saved, sender).notes
        found["images"].append(call("cached_images"))
        call("wake_up")
        found["after"] = call("logprobs", prompt)
        if hasattr(LLM, "get_weight_version"):
            found["version"] = call("get_weight_version")
        else:
            (found["version"],) = call("collective_rpc", LABEL_METHOD, None, ("",))
        (found["transport"],) = sender.transports.values()
        send(saved, sender, only_first=True)
    try:
        found["mixed"] = call("logprobs", prompt)
    except Exception as error:
        found["mixed"] = str(error)
    return found


def in_process():
    llm = LLM(**arguments)
    return exercise(llm, lambda name, *args: getattr(llm, name)(*args))


def in_ray():
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # loopback only
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)
    import ray
    import torch
    from ray._private.node import Node

    # The dashboard's process asks cloud metadata services where it is, even with statistics off.
    Node.start_api_server = lambda self, **options: None
    gpus = min(1, torch.cuda.device_count())
    ray.init(
        address="local",
        num_cpus=1,
        num_gpus=gpus,
        include_dashboard=False,
        object_store_memory=80 << 20,
        _temp_dir=str(folder / "ray"),
    )
    actor = ray.remote(num_gpus=gpus)(LLM).remote(**arguments)
    ray.get(actor.reset_prefix_cache.remote())
    try:
        return exercise(actor, lambda name, *args: ray.get(getattr(actor, name).remote(*args)))
    finally:
        ray.shutdown()


result = {"process": in_process, "ray": in_ray}[arguments.pop("where")]()
hand_back(result)
