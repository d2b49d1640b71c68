"""Stand-ins for slime, NeMo RL and Ray, which keep the order of their calls and their habits.

Neither framework can be installed without a GPU stack. The model in them is Megatron's own.
"""

import sys
from types import ModuleType


def install(monkeypatch, modules):
    """Put these modules and their parents in place. The plug-ins are imported afresh over them."""
    made = {}
    for name, contents in modules.items():
        parts = name.split(".")
        for depth in range(1, len(parts) + 1):
            path = ".".join(parts[:depth])
            if path not in made:
                made[path] = ModuleType(path)
                monkeypatch.setitem(sys.modules, path, made[path])
                if depth > 1:
                    setattr(made[path.rpartition(".")[0]], parts[depth - 1], made[path])
        vars(made[name]).update(contents)
    plug_ins = ("qexport.integrations.slime.", "qexport.integrations.nemo_rl.")
    for name in [it for it in sys.modules if it.startswith(plug_ins)]:
        del sys.modules[name]
