"""Usage: sglang_reload FOLDER GPU CASES

Reloads models in SGLang's own runner, loaders and update routes, on the CUDA branches of a GPU
in `sglang_gpu.GPUS`, with and without qexport's plugin. No forward pass runs.

CASES is a JSON file of `{name: {"folders": [A, B], "options": {}, "environment": {}}}`, where A
and B are two saved exports and `options` are the server's. It may name other `trials`. Each trial
of a case has a process of its own, and the result has what each returned or raised.
"""

import contextlib
import gc
import json
import multiprocessing
import os
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import sglang_gpu
import torch
import xxhash
from results import hand_back
from safetensors.torch import load_file

sglang_gpu.pretend(sys.argv[2])

import sglang.srt.managers.scheduler  # noqa: E402, F401  (as a worker has)
from sglang.benchmark import model_batch as setup  # noqa: E402
from sglang.srt import runtime_context as context  # noqa: E402
from sglang.srt.distributed import communication_op  # noqa: E402
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata  # noqa: E402
from sglang.srt.layers.quantization import fp8_utils  # noqa: E402
from sglang.srt.layers.rotary_embedding import factory as rotary  # noqa: E402
from sglang.srt.managers import io_struct as requests  # noqa: E402
from sglang.srt.managers.scheduler_components import weight_updater  # noqa: E402
from sglang.srt.models.registry import ModelRegistry  # noqa: E402
from sglang.srt.plugins import load_plugins  # noqa: E402
from sglang.srt.server_args import ServerArgs  # noqa: E402

from qexport.worker.sglang import MARK, handshake  # noqa: E402

RUNNER = "sglang.srt.model_executor.model_runner"
NO_WEIGHTS = ("quant_config", "config", "moe_runner_config", "runner", "kernel_config", MARK)
TOLD = (
    "attention_backend", "decode_attention_backend", "fp8_gemm_runner_backend", "kv_cache_dtype",
    "fp4_gemm_runner_backend", "moe_runner_backend", "moe_a2a_backend", "device",
)  # fmt: skip


class Worker:
    """What a scheduler holds for its updates."""

    def __init__(self, case, folder, plugin):
        os.environ.update(case.get("environment", {}))
        rendezvous = f"file://{sys.argv[1]}/rendezvous-{os.getpid()}"
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = rendezvous
        if plugin:
            load_plugins()
        options = {"skip_tokenizer_init": True, "bf16_gemm_backend": "torch"}
        arguments = ServerArgs(model_path=folder, **options | case.get("options", {}))
        arguments.resolve_once()
        self.arguments = arguments
        context.publish(
            arguments, role="scheduler", ranks=context.SpawnRanks(world_rank=0, gpu_id=0)
        )
        context.get_context().override("test", device="cpu")
        setup._init_process_global_configs()
        config = setup.ModelConfig.from_server_args(arguments)
        with mock.patch.object(setup.bootstrap, "_bind_threads_if_cpu"):
            setup.bootstrap.init_parallel_runtime(server_args=arguments, device="cpu", dist_port=0)
        setup.bootstrap.init_layer_runtime(model_config=config)
        roles = setup.resolve_model_execution_configs({setup.ModelRole.TARGET: config})
        context.install_model_execution_configs(roles)
        with (
            setup.model_role_scope(setup.ModelRole.TARGET),
            mock.patch.object(rotary, "get_rope_cpu", lambda *args: rotary.get_rope(*args[:-1])),
            mock.patch(f"{RUNNER}.adjust_config_with_unaligned_cpu_tp", lambda config, *_: config),
        ):
            self.runner = setup.ModelRunner(config, 0.5, 0, 0, arguments)
        self.model = self.runner.model
        self.draft = mock.Mock(_draft_weight_update_error=None)
        self.draft.weight_update_runners.return_value = []
        worker = SimpleNamespace(
            model_runner=self.runner,
            weight_update_runners=lambda: [("target", self.runner)],
            deserialize_own_rank=lambda _: self._bucket,
        )
        self.routes = weight_updater.SchedulerWeightUpdaterManager(
            tp_worker=worker,
            draft_worker=self.draft,
            memory_saver_adapter=mock.Mock(enabled=False),
            flush_cache=None,
            is_fully_idle=None,
            scheduler=mock.Mock(),
        )

    def greeting(self):
        reply = done(self.routes.check_weights(requests.CheckWeightsReqInput(**handshake.REQUEST)))
        return reply.payload[0].checksums.get(MARK)

    def begin(self, mark=MARK):
        request = requests.BeginWeightUpdateReqInput(rid=mark, selector="target")
        done(self.routes.begin_weight_update(request))

    def load(self, tensors):
        self._bucket = tensors
        request = requests.UpdateWeightsFromTensorReqInput(
            serialized_named_tensors=[], selector="target", flush_cache=False
        )
        done(self.routes.update_weights_from_tensor(request))

    def end(self):
        done(self.routes.end_weight_update(requests.EndWeightUpdateReqInput()))

    def from_tensors(self, folder, mark=MARK):
        self.begin(mark)
        for bucket in buckets(folder):
            self.load(bucket)
        self.end()

    def from_disk(self, folder, mark=MARK):
        request = requests.UpdateWeightFromDiskReqInput(
            rid=mark, model_path=folder, load_format="auto", flush_cache=False
        )
        done(self.routes.update_weights_from_disk(request))

    def members(self):
        """Every tensor, flag and number of the model and of the objects that run its layers."""
        for name, module in self.model.named_modules():
            own = {"_weights_invalid_error": None, **vars(module), "_modules": None}
            yield from members(own, name)

    def contents(self):
        return {path: described(value) for path, value in self.members()}

    def graph(self):
        """What a CUDA graph holds: memory, whatever the model's attributes come to name."""
        return {path: it.data for path, it in self.members() if torch.is_tensor(it) and it.numel()}


def done(reply):
    if not reply.success:
        raise RuntimeError(reply.message)
    return reply


def buckets(folder):
    """One for each decoder layer, and one for the rest."""
    config = json.loads(Path(folder, "config.json").read_text()).get("quantization_config", {})
    suffix = "_inv" if config.get("quant_algo") == "MXFP8" else ""
    found = {}
    for path in sorted(Path(folder).glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            name += suffix * name.endswith(".weight_scale")
            found.setdefault(name.partition("layers.")[2][:1], []).append((name, tensor))
    return list(found.values())


def members(value, path, depth=0):
    if torch.is_tensor(value):
        yield path, value
        yield f"{path} type", type(value).__name__
        yield from members(vars(value), path, depth + 1)
    elif isinstance(value, bool | int | float | str | torch.dtype | None):
        yield path, value
    elif depth < 5 and not isinstance(value, torch.nn.Module):
        if isinstance(value, dict | list | tuple):
            items = value.items() if isinstance(value, dict) else enumerate(value)
        else:
            ours = type(value).__module__.startswith("sglang.") and hasattr(value, "__dict__")
            items = vars(value).items() if ours and not callable(value) else ()
        for key, each in items:
            if key not in NO_WEIGHTS or isinstance(each, dict):
                inner = path if key in ("_parameters", "_buffers") else f"{path}.{key}"
                yield from members(each, inner, depth + 1)


def described(value):
    if not torch.is_tensor(value):
        return repr(value)
    data = torch.empty(value.shape, dtype=value.dtype).copy_(value.data).view(-1)
    digest = xxhash.xxh64_hexdigest(data.view(torch.uint8).numpy()) if len(data) else ""
    return f"{value.dtype}{list(value.shape)} by {value.stride()}: {digest}"


def differing(expected, found):
    return sorted(key for key in expected | found if expected.get(key) != found.get(key))


def storages(tensors):
    return {it.untyped_storage().data_ptr(): it.untyped_storage().nbytes() for it in tensors}


def check(worker, graph, expected):
    """What differs from a cold load, in the model or in the memory that a graph reads."""
    stale = [f"graph: {path}" for path, it in graph.items() if described(it) != expected.get(path)]
    return differing(expected, worker.contents()) + stale


def cold(case, index):
    worker = Worker(case, case["folders"][index], plugin=False)
    info = worker.arguments.resolved_dict()
    told = {"info": {key: info[key] for key in TOLD}, "no_greeting": worker.greeting()}
    return {"contents": worker.contents(), "told": told}


def updates(case, colds, plugin=True, mark=MARK):
    """From A to B, back to A from disk, and to B again."""
    a, b = case["folders"]
    worker = Worker(case, a, plugin)
    graph = worker.graph()
    result = {"start": differing(colds[0], worker.contents())}
    result |= {"greeting": worker.greeting(), "updates": []}
    for route, index in ((worker.from_tensors, 1), (worker.from_disk, 0), (worker.from_tensors, 1)):
        try:
            route((a, b)[index], mark)
        except Exception as error:
            return result | {"raised": repr(error)}
        result["updates"].append(check(worker, graph, colds[index]))
    worker.begin(mark)
    result["begun"] = check(worker, graph, colds[1])
    worker.end()
    result["cancelled"] = check(worker, graph, colds[1])
    return result | {"draft": len(worker.draft.method_calls)}


def without_plugin(case, colds):
    return updates(case, colds, plugin=False)


def from_another_client(case, colds):
    return updates(case, colds, mark=None)


def interrupted(case, colds):
    """Updates that stop halfway, lack a layer or have a wrong tensor, each mended by the next."""
    a, b = case["folders"]
    worker = Worker(case, a, plugin=True)
    graph, whole, errors, mended = worker.graph(), buckets(b), [], []
    lacking = [[it for it in bucket if "o_proj" not in it[0]] for bucket in whole]
    wrong = [("model.norm.weight", torch.ones(7, 7))]
    for sent, ends in ((lacking, False), (lacking, True), ([*whole, wrong], True)):
        worker.begin()
        try:
            for bucket in sent:
                worker.load(bucket)
        except RuntimeError as error:
            errors.append(str(error))
        try:
            if ends:
                worker.end()
        except RuntimeError as error:
            errors.append(str(error))
        worker.from_tensors(b)
        mended.append(check(worker, graph, colds[1]))
    return {"errors": errors, "mended": mended}


def memory(case, colds):
    """Bytes of tensors: the model's, its largest layer's, and the most beyond the model's."""
    a, b = case["folders"]
    worker = Worker(case, a, plugin=True)
    model, beyond = storages(worker.graph().values()), []
    layers = [
        storages(filter(torch.is_tensor, (*it.parameters(recurse=False), *vars(it).values())))
        for it in worker.model.modules()
    ]

    def measure():
        held = storages(worker.graph().values())
        beyond.append(sum(size for address, size in held.items() if address not in model))

    def measured(process):
        return lambda layer: (process(layer), measure())

    packed = [it for it in worker.model.modules() if getattr(it, "quant_method", None)]
    for method in {it.quant_method for it in packed}:
        method.process_weights_after_loading = measured(method.process_weights_after_loading)
    worker.begin()
    for bucket in buckets(b):
        worker.load(bucket)
    measure()
    worker.end()
    measure()
    return {
        "model": sum(model.values()),
        "layer": max(sum(it.values()) for it in layers),
        "loaded": beyond[0],
        "peak": max(beyond),
        "after": beyond[-1],
    }


def from_dummy_weights(case, colds):
    dummy = {**case, "options": {**case.get("options", {}), "load_format": "dummy"}}
    worker = Worker(dummy, case["folders"][0], plugin=True)
    graph = worker.graph()
    worker.from_tensors(case["folders"][1])
    return check(worker, graph, colds[1])


def rebalanced(case, colds):
    """Whether an update puts each expert where the balancer has moved it."""
    worker = Worker(case, case["folders"][0], plugin=True)
    experts = [it for name, it in worker.model.named_parameters() if "experts.w13_weight" in name]
    order = torch.arange(len(experts[0])).roll(1)
    expected = [described(it.data[order]) for it in experts]
    placement = get_global_expert_location_metadata().physical_to_logical_map_cpu
    placement.copy_(placement.roll(1, 1))
    worker.from_tensors(case["folders"][0])
    return [expected, [described(it) for it in experts]]


def with_graphs(case):
    worker = Worker(case, case["folders"][0], plugin=True)
    worker.runner.decode_cuda_graph_captured = True
    worker.runner.recapture_decode_cuda_graph = capture = mock.Mock()
    return worker, capture


def kv_scales(case, colds):
    """The scales after an update, and the captures for the same scales and for new ones."""
    worker, capture = with_graphs(case)
    worker.from_tensors(case["folders"][0])
    captures = []
    for route, index in ((worker.from_disk, 0), (worker.from_tensors, 1), (worker.from_disk, 0)):
        capture.reset_mock()
        route(case["folders"][index])
        captures.append(capture.call_count)
    layers = [layer.self_attn.attn for layer in worker.model.model.layers]
    return {"captures": captures, "scales": [[it.k_scale_float, it.v_scale_float] for it in layers]}


def colocated(case, colds):
    """The captures so far: after an update with only the weights resumed, and after each resume."""
    worker, capture = with_graphs(case)
    worker.routes.offload_tags = {"kv_cache", "cuda_graph"}
    worker.from_tensors(case["folders"][1])
    captures = [capture.call_count]
    for tag in ("cuda_graph", "kv_cache", "kv_cache"):
        worker.routes.resume_memory_occupation(requests.ResumeMemoryOccupationReqInput(tags=[tag]))
        captures.append(capture.call_count)
    return captures


@contextlib.contextmanager
def beside_a_rank_that_fails():
    def gather(found, own, group):
        found[:] = own, ["rank 1 is out of memory"]

    group = SimpleNamespace(world_size=2, cpu_group=None)
    with (
        mock.patch.object(communication_op, "_control_request_groups", return_value=[group]),
        mock.patch.multiple(torch.distributed, all_gather_object=gather, barrier=mock.DEFAULT),
    ):
        yield


def peer_fails(case, colds):
    """The error of each route, the captures until then, and those after a whole update."""
    worker, capture = with_graphs(case)
    errors = []
    for route in (worker.from_tensors, worker.from_disk):
        try:
            with beside_a_rank_that_fails():
                route(case["folders"][1])
        except RuntimeError as error:
            errors.append(str(error))
    alone = capture.call_count
    worker.from_tensors(case["folders"][1])
    return {"errors": errors, "captures": [alone, capture.call_count]}


def other_release(case, colds):
    """What the hooks of a server's start pass to functions with one more argument."""
    from qexport.worker.sglang import hooks

    model, passed = torch.nn.Module(), []
    runner = mock.Mock(model=model)
    for hook, first in (
        (hooks._load_model, runner),
        (hooks._initialize, runner),
        (hooks._restore, model),
        (hooks._postprocess, model),
    ):
        hook(lambda *_, **added: passed.append(added), first, "cpu", added=1)
    return passed


def requantized(case, colds):
    """The share of one block FP8 layer's weights that SGLang's start has changed."""
    layer = Worker(case, case["folders"][0], plugin=False).model.model.layers[0].self_attn.o_proj
    saved = {name: it for bucket in buckets(case["folders"][0]) for name, it in bucket}
    name = "model.layers.0.self_attn.o_proj.weight"
    scales = layer.weight_scale_inv
    if scales.dtype == torch.int32:
        scales = fp8_utils.inverse_transform_scale_ue8m0(scales, mn=len(layer.weight))

    def values(codes, scales):
        return codes.float() * torch.kron(scales, torch.ones(128, 128))[:, : codes.shape[1]]

    sent = values(saved[name], saved[f"{name}_scale_inv"])
    return (values(layer.weight, scales) != sent).float().mean().item()


def forked(function, *arguments):
    """`{"result": ...}`, or `{"error": ...}`."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            with torch.no_grad():
                writer.send({"result": function(*arguments)})
        except BaseException as error:
            writer.send({"error": repr(error), "traceback": traceback.format_exc()})
        finally:
            os._exit(0)
    writer.close()
    reply = reader.recv()
    os.waitpid(child, 0)
    return reply


def run(case):
    colds = [forked(cold, case, index) for index in range(2)]
    if "error" in colds[0]:
        return {"cannot_start": colds[0]}
    contents = [each["result"]["contents"] for each in colds]
    names = case.get("trials", ("updates", "without_plugin"))
    trials = {name: forked(globals()[name], case, contents) for name in names}
    return {**colds[0]["result"]["told"], "changed": differing(*contents), **trials}


def main():
    cases = json.loads(Path(sys.argv[3]).read_text())
    for case in cases.values():
        config = json.loads(Path(case["folders"][0], "config.json").read_text())
        ModelRegistry.resolve_model_cls(config["architectures"])
    sglang_gpu.replace_own_kernels()
    torch.use_deterministic_algorithms(True)  # so that `torch.empty` is the same in each process
    gc.freeze()
    hand_back({name: run(case) for name, case in cases.items()})


main()
