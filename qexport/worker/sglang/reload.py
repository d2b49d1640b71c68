"""One model's reloads: unpack at the first tensor, load, then repack layer by layer."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers.quantization.base_config import QuantizeMethodBase
from sglang.srt.model_loader.loader import _modules_with_quant_method, device_loading_context
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.model_loader.weight_utils import maybe_remap_kv_scale_name
from torch import Tensor, nn

from qexport.errors import TransferError
from qexport.worker.sglang.captured import CapturedTensors
from qexport.worker.sglang.layer import PackedLayer

NamedTensors = Iterable[tuple[str, Tensor]]


class ModelReload:
    """Made with the model, before its first load.

    Attributes:
        claimed: An update from qexport is open. Otherwise SGLang's own code runs.
        unpacked: The layers are loadable, and their old weights are gone.
        failure: Why the open update cannot be finished.
        never_loaded: A weight or scale that SGLang's loader passed over when the server started.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        packed = {
            module
            for module, method in _modules_with_quant_method(model)
            if not type(method).__name__.startswith("Unquantized")  # SGLang reloads those itself
        }
        self.layers = {
            it: PackedLayer(name, it) for name, it in model.named_modules() if it in packed
        }
        self._kv_scales = {
            f"{layer.name}.{key}": (module, key)
            for module, layer in self.layers.items()
            for key in ("k_scale", "v_scale")
            if layer.checkpoint_dtype(key)
        }
        self.claimed = self.unpacked = False
        self.failure: str | None = None
        self.never_loaded: str | None = None
        self._started = self._blank = False
        self._captured: dict[nn.Module, CapturedTensors] = {}
        self._memory: dict[nn.Module, dict[str, Tensor]] = {}
        self._own_loader: Any = None

    def note_first_load(self) -> None:
        """SGLang drops a checkpoint's tensor without a word if it has no parameter of that name."""
        if self._started:
            return
        first: dict[tuple[type, str], str] = {}
        written = set()
        for module, layer in self.layers.items():
            for key, was in layer.first_load().items():
                first.setdefault(kind := (type(module.quant_method), key), f"{layer.name}.{key}")
                written |= {kind} if was else set()
        # One layer may well be all zeros, so only a parameter that no layer got counts.
        self.never_loaded = next((it for kind, it in first.items() if kind not in written), None)

    def note_repacking(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._dtype, self._started = device, dtype, True
        for layer in self.layers.values():
            layer.note_repacking()

    def claim(self) -> None:
        """Open an update, or start the open one again. Changes no weight."""
        if not self.claimed:
            self._own_loader = vars(self.model).get("load_weights")
            self._load: Any = self.model.load_weights
            vars(self.model)["load_weights"] = self._load_weights
        self.claimed, self._blank, self.failure = True, False, None

    def release(self) -> None:
        if self.claimed:
            del vars(self.model)["load_weights"]
            if self._own_loader is not None:
                vars(self.model)["load_weights"] = self._own_loader
        self.claimed = False

    @torch.no_grad()
    def repack(self) -> None:
        if not self.unpacked:
            return
        if not self._blank or self.failure:
            raise TransferError(self.failure or "An earlier update left it half written")
        self._blank = False
        if missing := self._unloaded():
            raise TransferError(
                f"SGLang's loader for this model put nothing into {missing[0]}, of {len(missing)}"
                " such tensors. Use another layout, and start SGLang from that export"
            )
        methods = dict(_modules_with_quant_method(self.model))
        with set_default_torch_dtype(self._dtype):  # as at the start
            for module, method in methods.items():
                with device_loading_context(module, self._device):
                    method.process_weights_after_loading(module)
                self._captured[module].restore()  # now, so that one layer at most is held twice
        for module, captured in self._captured.items():
            if module not in methods:
                captured.restore()
        self.unpacked, self._captured, self._memory = False, {}, {}

    def _unloaded(self) -> list[str]:
        """With one wait for the device."""
        flags = {
            name: it for layer in self.layers.values() for name, it in layer.unloaded().items()
        }
        if not flags:
            return []
        found = torch.stack([it.to(self._device) for it in flags.values()]).tolist()
        return list(itertools.compress(flags, found))

    def _load_weights(self, weights: NamedTensors, *args: Any, **kwargs: Any) -> Any:
        try:
            if not self._blank:
                self._unpack()
            rest = self._without_kv_scales(weights)
            # Some models go through a list more than once.
            return self._load(list(rest) if isinstance(weights, list) else rest, *args, **kwargs)
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            raise

    @torch.no_grad()
    def _unpack(self) -> None:
        if not self.unpacked:  # after a failure, what the graphs captured is known already
            modules = self.model.named_modules()
            self._captured = {it: CapturedTensors(name, it) for name, it in modules}
            self._memory = {module: layer.memory() for module, layer in self.layers.items()}
        self.unpacked = True
        for module, method in _modules_with_quant_method(self.model):
            if module in self.layers:
                self.layers[module].unpack(self._memory[module])
            elif isinstance(method, QuantizeMethodBase):
                with device_loading_context(module, self._device):
                    method.restore_weights_before_loading(module)
        self._blank = True

    def _without_kv_scales(self, weights: NamedTensors) -> Iterator[tuple[str, Tensor]]:
        """Loads them here, since the loaders of some models, such as Qwen2-MoE's, drop them."""
        scales = {name: getattr(*place) for name, place in self._kv_scales.items()}
        for name, tensor in weights:
            is_scale = scales and name.endswith((".k_scale", ".v_scale"))
            if is_scale and (own := maybe_remap_kv_scale_name(name, scales)) in scales:
                scales[own].data.copy_(tensor.reshape(()))
            else:
                yield name, tensor
