"""A whole update of SmolLM2 in a real vLLM server, beside two common ways to do it.

python -m benchmarks.update_speed [--recipes int4_w4a16 fp8_channel] [--repeats 5]

Each way pauses, loads, flushes the prefix cache and resumes. The other two get every advantage:
compressed-tensors has its scales beforehand and its file stays in the page cache, and tensor by
tensor uses qexport's encoder and shared memory.
"""

import argparse
import dataclasses
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import save_file

import qexport
from tests.support.engines import serve_vllm
from tests.support.engines.cases import distance
from tests.support.exports import calibrate
from tests.support.models import smollm


class TensorByTensor:
    """A sender that makes one request for each tensor."""

    def __init__(self, connection, plan):
        self.connection = connection
        specs = (dataclasses.replace(spec, group=i) for i, spec in enumerate(plan.tensors))
        self.plan = dataclasses.replace(plan, tensors=tuple(specs))
        self.allocate, self.commit = connection.allocate, connection.commit
        self.abort = connection.abort

    def begin(self, plan, version):
        self.connection.begin(self.plan, version)

    def send(self, bucket):
        for entry in bucket.entries:
            data = bucket.data[entry["offset"] : entry["offset"] + entry["nbytes"]]
            self.connection.send(qexport.Bucket(data, [{**entry, "offset": 0}]))


def through_disk(model, export, server, folder):
    """compressed-tensors packs the weights, and vLLM reloads them from a checkpoint."""
    config = export.config["quantization_config"]
    scheme = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    sent = dict(export)
    parameters = {name: parameter.data for name, parameter in model.named_parameters()}

    def update():
        tensors = {}
        for name, weight in parameters.items():
            module = name.removesuffix("weight")
            if name in export.plan.schemes:
                scales = {"weight_scale": sent[f"{module}weight_scale"]}
                packed = compressor.compress({"weight": weight, **scales}, scheme)
                tensors |= {module + key: it.contiguous() for key, it in packed.items()}
            else:
                tensors[name] = weight
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        paused = time.perf_counter()
        server.post("/pause", mode="wait", clear_cache=False)
        call = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        server.post("/collective_rpc", call)
        server.post("/reset_prefix_cache")
        server.post("/resume")
        return time.perf_counter() - paused

    return update


def measure(recipe, repeats, bucket_size, device, folder):
    model = qexport.quantize(smollm(), recipe, calibration=calibrate).to(device)
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    with serve_vllm(export.save(folder / "start")) as server:
        cold = server.logprobs()
        with qexport.connect("vllm", server.url) as sender:
            slow = TensorByTensor(sender, export.plan)

            def whole():
                return export.send(sender, bucket_size=bucket_size).paused_seconds

            ways = {
                "qexport": whole,
                "compressed-tensors and disk": through_disk(model, export, server, folder / "disk"),
                "tensor by tensor": lambda: export.send(slow).paused_seconds,
            }
            found = {}
            for name, update in ways.items():
                runs = []
                for _ in range(repeats + 1):
                    start = time.perf_counter()
                    paused = update()
                    runs.append((time.perf_counter() - start, paused))
                found[name] = [statistics.median(each) for each in zip(*runs[1:], strict=True)]
                # Another exporter rounds some ties the other way.
                assert distance(server.logprobs(), cold) < (0.5 if "disk" in name else 1e-9)
            whole()  # the engine checks the plan anew after another sender's
            stages = export.send(sender, bucket_size=bucket_size).stages
    print(f"\n{recipe}: {len(export.plan.tensors)} tensors, {export.plan.total_bytes / 1e6:.0f} MB")
    for name, (seconds, paused) in found.items():
        ratio = seconds / found["qexport"][0]
        print(f"  {name:28} {seconds * 1e3:6.0f} ms  {ratio:5.1f}x   paused {paused * 1e3:5.0f} ms")
    print("  qexport's stages:", ", ".join(f"{k} {v * 1e3:.0f} ms" for k, v in stages.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["int4_w4a16", "fp8_channel", "int8_w8a8"])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--bucket-size", type=int, default=256 << 20)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as folder:
            measure(recipe, options.repeats, options.bucket_size, options.device, Path(folder))


if __name__ == "__main__":
    main()
