"""verl's Megatron trainer, with quantizers. verl's critic is another class, and has none."""

import contextlib
from typing import Any

from verl.workers.engine import MegatronEngineWithLMHead

import qexport
from qexport.errors import UnsupportedError
from qexport.integrations.policy.conversion import Conversion
from qexport.integrations.policy.head import require_unquantized_head
from qexport.integrations.verl.trainer import QuantizedTrainer

_SETTINGS = "actor_rollout_ref.actor.megatron"


class MegatronEngine(QuantizedTrainer, MegatronEngineWithLMHead):
    _conversion: Conversion | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_what_cannot_be_exported()
        if self.options.training_recipe is not None:
            _require_max_calibration(self.options.training_recipe)

    def _refuse_what_cannot_be_exported(self) -> None:
        config = self.engine_config
        if self._qat_enabled:
            raise UnsupportedError(f"verl's QAT is on too. Set {_SETTINGS}.qat.enable=False.")
        if self.model_config.lora.get("rank", 0) > 0:
            raise UnsupportedError(
                "Megatron-Bridge adds a LoRA adapter's output to the quantized layer's, which no"
                " quantized weight equals. Set actor_rollout_ref.model.lora.rank=0, or train LoRA"
                " with actor_rollout_ref.actor.strategy=fsdp2."
            )
        if config.use_megatron_fsdp:
            raise UnsupportedError(
                "Megatron-FSDP holds the weights in flat shards, which qexport does not read. Set"
                f" {_SETTINGS}.use_megatron_fsdp=False."
            )
        for name in ("fp8", "fp4"):
            if self.options.recipe is not None and config.override_transformer_config.get(name):
                raise UnsupportedError(
                    "Transformer Engine would quantize the weights and activations once more, which"
                    f" vLLM does not. Remove {_SETTINGS}.override_transformer_config.{name}."
                )

    def _build_megatron_module(self) -> Any:
        """verl has then loaded the weights, and has neither offloaded them nor an optimizer."""
        chunks, options = super()._build_megatron_module(), self.options
        if (recipe := self._own_recipe()) is not None:
            data = {"calibration": options.calibration, "tokenizer": self.model_config.tokenizer}
            self._conversion = Conversion(
                chunks, lambda: qexport.quantize(chunks, recipe, bridge=self.bridge, **data)
            )
        if not self.engine_config.forward_only:
            source = {"hf_config": self.model_config.hf_config, "bridge": self.bridge}
            self._become_actor(chunks, options.calibration, **source)
        return chunks

    def _maybe_enable_fused_kernels(self) -> None:
        super()._maybe_enable_fused_kernels()
        is_quantized_actor = QuantizedTrainer.actor is self and self._conversion is not None
        if self.engine_config.use_fused_kernels and is_quantized_actor:
            require_unquantized_head(self.export.plan, "actor_rollout_ref.model.use_fused_kernels")

    def save_checkpoint(self, local_path: str, *args: Any, **kwargs: Any) -> None:
        self._save_export(local_path)
        with self._unquantized():
            super().save_checkpoint(local_path, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """verl updates vLLM next, which measures the amax of the loaded weights."""
        with self._unquantized():
            super().load_checkpoint(*args, **kwargs)

    def _unquantized(self) -> contextlib.AbstractContextManager[None]:
        """Checkpoints are those of a job without qexport: verl's default format holds no amax."""
        return contextlib.nullcontext() if self._conversion is None else self._conversion.undone()


def _require_max_calibration(recipe: str) -> None:
    from qexport.training.loaders.recipes import load_recipe  # only trainers need ModelOpt

    if others := [name for name in load_recipe(recipe).methods if name != "max"]:
        raise UnsupportedError(
            f"{recipe} is calibrated by {others[0]}, whose result verl's Megatron checkpoints would"
            " not hold. Choose a recipe whose algorithm is max, such as int4_w4a16 or nvfp4."
        )
