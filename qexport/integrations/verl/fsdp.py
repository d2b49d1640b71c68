"""verl's FSDP trainer, with quantizers. It is the actor, and the reference policy too."""

from collections.abc import Callable
from typing import Any

import torch
from verl.workers.engine import FSDPEngineWithLMHead

import qexport
from qexport.errors import UnsupportedError
from qexport.integrations.verl.trainer import QuantizedTrainer


class FsdpEngine(QuantizedTrainer, FSDPEngineWithLMHead):
    def __init__(self, model_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model_config, *args, **kwargs)
        if self._qat_enabled:
            raise UnsupportedError(
                "verl's QAT is on too. Set actor_rollout_ref.actor.fsdp_config.qat.enable=False."
            )
        if self._is_lora and not model_config.lora.get("merge"):
            raise UnsupportedError(
                "The base weight and its LoRA adapter are quantized together, so vLLM must"
                " get them merged. Set actor_rollout_ref.model.lora.merge=True."
            )
        if self._is_lora and not (self.options.quantize_reference or self.options.rollout_only):
            raise UnsupportedError(
                "With LoRA, verl's reference policy is the actor without its adapters, so it is"
                " quantized. Leave qexport_quantize_reference at True."
            )

        is_packed = getattr(model_config.hf_config, "quantization_config", None)
        if is_packed and self.options.recipe_is_checkpoint():
            raise UnsupportedError(
                f"verl cannot train the packed weights of {model_config.path}. Set"
                " actor_rollout_ref.model.path to the 16-bit original, or to a folder with"
                " qexport.load_dequantized(...) and the tokenizer. Keep qexport_recipe as it is."
            )

    def _build_fsdp_module(self, module: Any) -> Any:
        """Quantizes after sharding. Before it, only rank 0 has weights, and on the host."""
        module, recipe = super()._build_fsdp_module(module), self._own_recipe()
        if recipe is not None:
            qexport.quantize(module, recipe, calibration=self._calibration(module))
        if not self.engine_config.forward_only:
            self._become_actor(module, self._calibration(module) if recipe is None else None)
        return module

    def _calibration(self, module: Any) -> Callable[[Any], None] | None:
        from qexport.training.calibration import forward_loop  # only trainers need ModelOpt

        if self.options.recipe is None or self.options.calibration is None:
            return None
        loop = forward_loop(module, self.options.calibration, self.model_config.tokenizer)

        def run(model: Any) -> None:
            assert loop is not None
            with module.register_forward_pre_hook(self._as_verl_calls, with_kwargs=True):
                loop(model)

        return run

    def _as_verl_calls(self, module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Adds what verl's own forward functions need to a calibration pass."""
        ids = args[0] if args else kwargs["input_ids"]
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        rope = getattr(self.model_config.hf_config.get_text_config(), "rope_parameters", None)
        if "mrope_section" in (rope or {}):  # text, time, height and width
            positions = positions.expand(4, -1, -1)
        return (), {**kwargs, "input_ids": ids, "position_ids": positions, "return_dict": True}

    def save_checkpoint(self, local_path: str, *args: Any, **kwargs: Any) -> None:
        self._save_export(local_path)
        self._leave_out_weight_amax()
        super().save_checkpoint(local_path, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._leave_out_weight_amax()
        super().load_checkpoint(*args, **kwargs)

    def _leave_out_weight_amax(self) -> None:
        """Each update measures them afresh. Without them, verl's own tools read a checkpoint."""
        from qexport.sources import quantizers
        from qexport.sources.walk import enabled_quantizers

        for ref in enabled_quantizers(self.module):
            if ref.is_weight and quantizers.calibrates(ref.quantizer):
                for name in (quantizers.AMAX, quantizers.GLOBAL_AMAX):
                    if (amax := quantizers.attribute(ref.quantizer, name)) is not None:
                        ref.quantizer.register_buffer(name, amax, persistent=False)
