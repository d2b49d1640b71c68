"""torch 2.16 has no `torch.jit.script`, without which ModelOpt up to 0.49 cannot be imported.

The stand-in must be there before whichever module is the first to import ModelOpt, and
`import qexport` must not load torch. So it is put in by a finder that finds nothing.
"""

import sys


class _BeforeModelOpt:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if name == "modelopt.torch":
            import torch

            if not hasattr(torch.jit, "script"):
                vars(torch.jit)["script"] = lambda function: function


def keep_modelopt_importable() -> None:
    """Where torch cannot script ModelOpt's one scripted function, it runs as plain Python."""
    sys.meta_path.insert(0, _BeforeModelOpt)
