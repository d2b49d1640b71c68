"""Wrote `files/`, with the first release's own code. The files are never written again.

    git worktree add ../first b5c5736
    cd ../first && python ../qexport/tests/first_release/record.py OUT

It imports that release's internals, so it does not run on a later one.
"""

import base64
import hashlib
import inspect
import json
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, ".")

import modelopt.torch.opt as mto
import torch
import transformers
import typer
from qexport.delta.endpoint import StagingEndpoint
from qexport.transfer.transports.base import Seat
from safetensors.torch import save_file

import qexport
from qexport.cli.commands import app
from qexport.integrations import trl
from tests.support.exports import PACKED_LAYOUTS, by_modelopt, quantized, rule, trained_weights
from tests.support.models import tiny, tokens

OUT = Path(sys.argv[1])
SMALL = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}
SAVED = [("fp8_kv", "folded"), ("int4_w4a16", "compressed-tensors"), ("nvfp4", "modelopt")]
# The methods that the manual lists, of the classes that have others too.
DOCUMENTED = {
    "Connection": "begin send commit abort allocate close versions version transports",
    "LocalEngine": "begin send commit abort",
    "VersionDirectory": "begin send commit abort version take_companions",
}


def write_json(name, value):
    (OUT / name).write_text(json.dumps(value, indent=1) + "\n")


def write_lines(name, values):
    (OUT / name).write_text("".join(json.dumps(each) + "\n" for each in values))


def digests(tensors):
    return {
        name: hashlib.sha256(it.reshape(-1).view(torch.uint8).numpy().tobytes()).hexdigest()[:16]
        for name, it in dict(tensors).items()
    }


def step(model):
    model.model.layers[0].mlp.up_proj.weight.data[3] *= -1
    model.model.norm.weight.data[5] += 0.25


@torch.no_grad()
def trained(model):
    weights = {name: it.contiguous() for name, it in trained_weights(model).items()}
    return weights | {"logits": model(input_ids=tokens(1, 8)).logits}


def plans():
    families = {name: "qwen3_moe" if "experts" in name else "llama" for name in PACKED_LAYOUTS}
    models = [(name, quantized(name, it, num_hidden_layers=1)) for name, it in families.items()]
    odd = [rule("*proj.*_quantizer", num_bits=6)]
    models.append((None, by_modelopt(tiny(num_hidden_layers=1), odd)))
    for recipe, model in models:
        for layout in ("folded", *PACKED_LAYOUTS.get(recipe, ())):
            plan = qexport.export_for_rollout(model, layout=layout).plan
            fields = json.loads(plan.to_json())
            yield {"recipe": recipe, "fingerprint": plan.fingerprint, "plan": fields}


def saved_exports():
    for recipe, layout in SAVED:
        model, folder = quantized(recipe, **SMALL), OUT / "exports" / f"{recipe}-{layout}"
        qexport.export_for_rollout(model, layout=layout).save(folder)
        save_file(trained(model), f"{folder}.safetensors")


def versions():
    model = quantized("int4_w4a16", **SMALL)
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    directory, expected = qexport.VersionDirectory(OUT / "versions"), {}
    for _ in range(3):
        step(model)
        expected[export.send(directory, delta=True, bucket_size=20_000).version] = digests(export)
    write_json("versions.json", expected)


def modelopt_checkpoint():
    model = quantized("nvfp4", **SMALL)
    mto.save(model, OUT / "modelopt.pth")
    save_file(trained(model), OUT / "modelopt.safetensors")


def stacks():
    """Families whose stacks of experts were later quantized or sent in another way."""
    sizes = SMALL | {"vocab_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 16, "num_experts_per_tok": 2, "intermediate_size": 48}
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    tower |= {"patch_size": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = sizes | {"num_experts": 2, "moe_intermediate_size": 8, "rope_parameters": rope}
    configs = [
        transformers.JetMoeConfig(**sizes, num_local_experts=2, kv_channels=16),
        transformers.GptOssConfig(**sizes, num_local_experts=2),
        transformers.Qwen3VLMoeConfig(
            text_config=text, vision_config=tower | {"deepstack_visual_indexes": []}
        ),
    ]
    for config in configs:
        folder, has_tower = OUT / "stacks" / config.model_type, bool(config.sub_configs)
        kind = "AutoModelForImageTextToText" if has_tower else "AutoModelForCausalLM"
        torch.manual_seed(0)
        model = getattr(transformers, kind).from_config(config, dtype=torch.bfloat16).eval()
        qexport.quantize(model, "fp8_channel")
        if has_tower:
            qexport.export_for_rollout(model).save(folder)
        else:
            config.save_pretrained(folder)
            mto.save(model, folder / "modelopt.pth")
        logits = model(input_ids=torch.arange(3, 11)[None]).logits.detach()
        save_file({"logits": logits}, f"{folder}.safetensors")


class Worker:
    """A `vllm.LLM` of one worker, which notes each message, its bucket and its reply."""

    def __init__(self):
        self.endpoint = StagingEndpoint(self, Seat(0, torch.device("cpu")), alone=True)
        self.lines, self.weights, self.failures, self.label = [], {}, 0, "default"

    def collective_rpc(self, method, args):
        line = {"method": method, "message": json.loads(args[0])}
        if address := line["message"].get("address"):
            self.folder = Path(address["folder"])
            address["folder"] = self.folder.name
        if shipment := line["message"].get("shipment"):
            data = (self.folder / shipment["ticket"]["file"]).read_bytes()
            line["data"] = base64.b64encode(data).decode()
        failures = self.failures
        line["reply"] = self.endpoint.handle(args[0])
        self.lines.append(line | {"fails": self.failures < failures, "serves": self.served})
        return [line["reply"]]

    served = None

    def check(self, plan):
        return ["A note."]

    def open(self):
        self.served = None

    def load(self, tensors):
        if self.failures:
            self.failures -= 1
            raise MemoryError("out of memory")
        self.weights |= {name: it.clone() for name, it in tensors}

    def seal(self):
        self.served = hashlib.sha256(json.dumps(digests(self.weights)).encode()).hexdigest()[:16]

    def reset_prefix_cache(self, *flags): ...
    def wake_up(self, tags): ...

    def get_weight_version(self):
        return self.label

    def update_weight_version(self, label):
        self.label = label


def protocol():
    """A full update, a failed one, a staged one, a delta, and a delta that is undone."""
    model, worker = quantized("int4_w4a16", vocab_size=256, **SMALL), Worker()
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    updates = [(False, 0), (False, 1), (True, 0), (True, 0), (True, 1)]
    with (
        tempfile.TemporaryDirectory() as folder,
        qexport.connect("vllm", worker, directory=folder) as engine,
    ):
        for number, (delta, worker.failures) in enumerate(updates):
            step(model)
            export.save(OUT / "protocol" / str(number))
            try:
                export.send(engine, delta=delta, bucket_size=20_000)
            except qexport.TransferError:
                assert updates[number][1]
    write_lines("protocol.jsonl", worker.lines)
    for path in (OUT / "protocol").glob("*/*config.json"):
        path.unlink()


def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [
        [it.name, it.kind.name, None if it.default is it.empty else repr(it.default)]
        for it in found
    ]


def members(name, kind):
    names = DOCUMENTED.get(name, " ".join(dir(kind))).split()
    inherited = {*dir(Exception), *dir(tuple)}
    for each in names:
        if not each.startswith("_") and each not in inherited:
            member = getattr(kind, each)
            yield f"{name}.{each}", parameters(member) if inspect.isfunction(member) else None


def api():
    from qexport.transfer.connection import Connection
    from qexport.transfer.sender import Receipt
    from qexport.verify import Verification

    public = {name: getattr(qexport, name) for name in qexport.__all__}
    returned = {kind.__name__: kind for kind in (Connection, Receipt, Verification)}
    found = {"integrations.trl.EngineRollouts": parameters(trl.EngineRollouts)}
    for name, value in (public | returned).items():
        made_by_us = name in ("Export", "Connection", "Sender") or name.endswith("Error")
        found[name] = None if made_by_us else parameters(value)
        if inspect.isclass(value):
            found |= dict(members(name, value))
    flags = {
        name: {it.name: [*it.opts, *it.secondary_opts] for it in command.params}
        for name, command in typer.main.get_command(app).commands.items()
    }
    write_lines("api.jsonl", found.items())
    write_lines("flags.jsonl", flags.items())


OUT.mkdir(parents=True)
shutil.copytree("recipes", OUT / "recipes")
write_lines("plans.jsonl", plans())
for part in (saved_exports, versions, modelopt_checkpoint, stacks, protocol, api):
    part()
