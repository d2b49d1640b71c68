"""A sharded `send` beside gathering each bf16 tensor and then quantizing it.

    python -m benchmarks.sharded_speed [speed] [memory]
    .engines/bridge/venv/bin/python -m benchmarks.sharded_speed bridge

Two forked gloo ranks on the CPU, one thread each. Rank 0 feeds the engine. Bytes between ranks are
those that each rank's process writes to its sockets. Memory needs Linux. The `bridge` table has
Megatron-Bridge's own exports, in the environment of `tests/support/engines/install-bridge`.
"""

import argparse
import time
import timeit
from importlib.util import find_spec

from tests.support import transformer_engine_cpu

if find_spec("transformer_engine") and not find_spec("transformer_engine_torch"):
    transformer_engine_cpu.install()  # Megatron and ModelOpt look for it as they are imported

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import qexport
from benchmarks import peers, shapes
from benchmarks.export_memory import peak_growth
from tests.support.megatron import to_megatron
from tests.support.megatron_models import build, randomized
from tests.support.ranks import run_ranks

RANKS, BUCKET_SIZE = 2, 32 << 20
RECIPES = ("fp8_channel", "fp8_block", "int4_w4a16", "nvfp4_w4a16")
BRIDGE_PACKS = ("fp8_channel", "nvfp4_w4a16")


def faster_peer(recipe, layer):
    seconds = {}
    for name in ("ModelOpt", "compressed-tensors"):
        if pack := peers.PEERS[name](recipe, [layer], folded=False):
            seconds[name] = min(timeit.repeat(pack, number=1, repeat=2))
    return min(seconds, key=seconds.get)


def socket_bytes():
    """Bytes that this process has written. Gloo writes its sockets with `writev`."""
    with open("/proc/self/io") as file:
        return next(int(line.split()[1]) for line in file if line.startswith("wchar"))


def measured(run, repeats):
    """The best time of the slowest rank, and the bytes that all ranks wrote in one run."""
    times = []
    for _ in range(repeats):
        dist.barrier()
        start, written = time.perf_counter(), socket_bytes()
        run()
        dist.barrier()
        times.append(time.perf_counter() - start)
    total = torch.tensor(socket_bytes() - written)
    dist.all_reduce(total)
    return min(times), int(total)


def gather_then_quantize(pieces, pack):
    """The best case: to rank 0 alone, into memory that is reused, with each amax known."""
    first = dist.get_rank() == 0
    inboxes = [[torch.empty_like(it) for _ in range(RANKS)] if first else None for it, _ in pieces]

    def run():
        for (local, axis), inbox in zip(pieces, inboxes, strict=True):
            dist.gather(local, inbox, dst=0)
            if first:
                torch.cat(inbox, axis)
        if first:
            pack()

    return run


def shard(model, trainer, recipe):
    """The quantized trainer, and each of its matrices' local shard with the axis of the split."""
    if trainer == "FSDP2":
        fully_shard(model)
        local = [
            (it._local_tensor.data, 0) for it in model.model.layers.parameters() if it.ndim == 2
        ]
        return model, local
    (chunk,) = qexport.quantize(to_megatron(model, tp=RANKS), recipe)
    matrices = [(name, it) for name, it in chunk.decoder.named_parameters() if it.ndim == 2]
    return chunk, [(it.data, int("proj" in name or "fc2" in name)) for name, it in matrices]


def engine(export):
    return qexport.Receiver(export.plan, lambda tensors: None) if dist.get_rank() == 0 else None


def speed(trainer, recipe, peer, model):
    def work():
        layers = [it for it in model.model.modules() if isinstance(it, torch.nn.Linear)]
        pack = None
        if dist.get_rank() == 0:
            whole = [copy_of(layer) for layer in layers]
            pack = peers.PEERS[peer](recipe, whole, folded=False)
        sharded, pieces = shard(model, trainer, recipe)
        export = qexport.export_for_rollout(
            sharded, layout="compressed-tensors", hf_config=model.config
        )
        sender = engine(export)
        ours = measured(lambda: export.send(sender, bucket_size=BUCKET_SIZE), 6)
        return *ours, *measured(gather_then_quantize(pieces, pack), 2)

    ours, our_bytes, theirs, their_bytes = run_ranks(RANKS, work, timeout=400)[0]
    print(
        f"| {trainer} | {recipe} | {ours:.3f} | {theirs:.2f} ({peer})"
        f" | {theirs / ours:.1f} | {our_bytes / their_bytes:.3f} |",
        flush=True,
    )


def copy_of(layer):
    """A layer that keeps its whole weight when the model is sharded."""
    shallow = object.__new__(type(layer))
    shallow.__dict__.update(layer.__dict__, _parameters=dict(layer._parameters))
    return shallow


def beside_bridge(recipe, config, rounds=5):
    """Each gives every tensor to both ranks, from a plan made beforehand. They take turns."""
    from megatron.bridge import AutoBridge

    config.architectures = ["Qwen3ForCausalLM"]

    def work():
        chunks = qexport.quantize(randomized(build(config, torch.bfloat16, tp=2, te=True)), recipe)
        layers = [it for it in chunks[0].modules() if hasattr(it, "weight_quantizer")]
        bridge = AutoBridge.from_hf_config(config)
        with peers.stock_quantizers(layers):
            plan = bridge.build_hf_modelopt_export_plan(chunks)
        tasks = bridge._model_bridge.build_conversion_tasks(bridge.hf_pretrained, chunks)
        export = qexport.export_for_rollout(chunks, layout="modelopt")

        def packed():
            with peers.stock_quantizers(layers):
                yield from bridge.export_hf_weights_modelopt(
                    chunks, show_progress=False, export_plan=plan
                )

        def unquantized():
            return bridge.export_hf_weights(chunks, show_progress=False, conversion_tasks=tasks)

        def timed(tensors):
            return measured(lambda: sum(1 for _ in tensors()), 1)

        same = share_of_equal_bytes(dict(export), dict(packed()))
        turns = [[*map(timed, (export.__iter__, packed, unquantized))] for _ in range(rounds)]
        return same, *map(min, zip(*turns, strict=True))

    same, ours, packed, unquantized = run_ranks(RANKS, work, timeout=400)[0]
    print(
        f"| {recipe} | {ours[0]:.3f} | {packed[0]:.2f} | {packed[0] / ours[0]:.1f}"
        f" | {unquantized[0]:.2f} | {unquantized[0] / ours[0]:.1f}"
        f" | {ours[1] / packed[1]:.3f} | {same:.2%} |",
        flush=True,
    )


def share_of_equal_bytes(ours, theirs):
    """That the two did the same job."""
    if different := ours.keys() ^ theirs.keys():
        raise RuntimeError(f"Only one of the exports has {sorted(different)}.")
    pairs = ([it[name].flatten().view(torch.uint8) for it in (ours, theirs)] for name in ours)
    equal = sum(int(torch.count_nonzero(a == b)) for a, b in pairs)
    return equal / sum(it.nbytes for it in ours.values())


def memory(experts, sizes):
    config = transformers.Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=1024,
        moe_intermediate_size=512,
        num_experts=experts,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
    )
    model, bucket_size = shapes.filled(config, "cpu"), 8 << 20

    def work():
        if "fsdp" in sizes:
            chunks = fully_shard(qexport.quantize(model, "int4_w4a16"))
        else:
            chunks = qexport.quantize(to_megatron(model, **sizes), "fp8_channel")

        def export():
            return qexport.export_for_rollout(chunks, layout="compressed-tensors", hf_config=config)

        group = max(len(bucket.data) for bucket in export().buckets(1))  # compiles the kernels too
        fresh = export()
        sender = engine(fresh)
        grown = peak_growth(
            lambda: fresh.send(sender, bucket_size=bucket_size), torch.device("cpu")
        )
        return grown, 2 * bucket_size + group, fresh.plan.total_bytes

    (sending, bound, total), (other, _, _) = run_ranks(RANKS, work, timeout=400)
    split = " ".join(f"{name.upper()} {size}" for name, size in sizes.items())
    figures = " | ".join(f"{size / 2**20:.1f}" for size in (sending, other, bound, total))
    print(f"| {split} | {experts} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["speed", "memory"])
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    args = parser.parse_args()
    if unknown := set(args.tables) - {"speed", "memory", "bridge"}:
        parser.error(f"the tables are speed, memory and bridge, not {', '.join(sorted(unknown))}")
    if "bridge" in args.tables and not find_spec("megatron.bridge"):
        parser.error("bridge needs Megatron-Bridge: tests/support/engines/install-bridge DIR")
    torch.set_num_threads(1)
    if "speed" in args.tables:
        print("| Trainer | Recipe | qexport, s | Gather and quantize, s | Times faster | Bytes |")
        print("|---" * 6 + "|")
        for recipe in args.recipes:
            model = shapes.quantized(shapes.dense_8b(1), recipe)
            peer = faster_peer(recipe, model.model.layers[0].self_attn.o_proj)
            for trainer in ("Megatron, TP 2", "FSDP2"):
                speed(trainer, recipe, peer, model)
    if "bridge" in args.tables:
        print(
            "| Recipe | qexport, s | Bridge packed, s | Times faster | Bridge in bf16, s"
            " | Times faster | Bytes | Equal output |"
        )
        print("|---" * 8 + "|")
        for recipe in (it for it in args.recipes if it in BRIDGE_PACKS):
            beside_bridge(recipe, shapes.dense_8b(1, "meta").config)
    if "memory" in args.tables:
        print("\n| Split | Experts | Sending rank, MiB | Other rank | The bound | The export |")
        print("|---" * 6 + "|")
        for sizes in ({"ep": 2}, {"etp": 2}, {"fsdp": 2}):
            for experts in (16, 160):
                memory(experts, sizes)


if __name__ == "__main__":
    main()
