"""Usage: cuda_readings FOLDER CASES

For each case in that JSON file, starts vLLM's worker from `export` as it would on its `gpu`, and
reads it before and after a `fault` of `planted`. `lora` names a layer to wrap, under all its
names, as --enable-lora does. Of the quantized matrix products, only FP8's has a stand-in.
"""

import json
import sys
import traceback
from pathlib import Path

import pretend_gpu

pretend_gpu.install()

from planted import Planted  # noqa: E402
from pretend_engine import Engine, same, state  # noqa: E402
from results import hand_back  # noqa: E402
from vllm.lora.layers import ColumnParallelLinearWithLoRA  # noqa: E402

import qexport  # noqa: E402
from qexport.export.saved import open_saved, verify_engine  # noqa: E402


def read(engine, folder):
    before = {
        name: it.clone() if hasattr(it, "clone") else it for name, it in state(engine.model).items()
    }
    with qexport.connect("vllm", engine) as connection:
        report = verify_engine(open_saved(folder), connection, 600)
    after = state(engine.model)
    assert all(same(after[name], value) for name, value in before.items())
    return {it.name: [it.engine[0].method, it.ok] for it in report.layers if it.engine}


def wrap(model, layer):
    wrapper = ColumnParallelLinearWithLoRA(layer)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is layer:
            model.set_submodule(name, wrapper)


def run(case):
    with pretend_gpu.machine(case["gpu"], case.get("environment", {})):
        engine, folder = Engine(case["export"], **case.get("options", {})), Path(case["export"])
        if "lora" in case:
            wrap(engine.model, engine.model.get_submodule(case["lora"]))
        found = [read(engine, folder)]
        if "fault" in case:
            Planted.plant(engine.worker, json.dumps([[0], *case["fault"]]))
            found.append(read(engine, folder))
    return found


def attempt(case):
    try:
        return run(case)
    except Exception:  # the other cases still run
        return traceback.format_exc()


hand_back({name: attempt(it) for name, it in json.loads(Path(sys.argv[2]).read_text()).items()})
