"""verl's FSDP trainer, with quantizers. It is the actor, and the reference policy too."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch
import torch.distributed as dist
from verl.utils.device import get_device_name
from verl.workers.engine import FSDPEngineWithLMHead

import qexport
from qexport.errors import UnsupportedError
from qexport.integrations.verl.options import PREFIX, read_options

if TYPE_CHECKING:
    from qexport.export.export import Export
    from qexport.wire.sender import Sender

log = logging.getLogger(__name__)

EXPORT_FOLDER = "quantized"
ONLY_COLOCATED = (
    "qexport's plug-in updates a colocated vLLM from an FSDP or FSDP2 actor. Set"
    " actor_rollout_ref.actor.strategy=fsdp2 or fsdp, actor_rollout_ref.rollout.name=vllm and"
    " actor_rollout_ref.rollout.checkpoint_engine.backend=naive, and give vLLM the actor's GPUs."
)


class QuantizedEngine(FSDPEngineWithLMHead):
    """Attributes:
    actor: The one in this process, for the rollout's adapter and server to find.
    """

    actor: ClassVar["QuantizedEngine | None"] = None
    export: "Export"

    def __init__(self, model_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model_config, *args, **kwargs)
        self.options = read_options(model_config.override_config)
        self._metrics: dict[str, list[float]] = {}
        # verl has copied the settings into the model's config, which engines and checkpoints get.
        for key in [key for key in vars(model_config.hf_config) if key.startswith(PREFIX)]:
            delattr(model_config.hf_config, key)
        if self._qat_enabled:
            raise UnsupportedError(
                "verl's QAT is on too. Set actor_rollout_ref.actor.fsdp_config.qat.enable=False."
            )
        if self._is_lora and not model_config.lora.get("merge"):
            raise UnsupportedError(
                "The trainer quantizes the base weight and its LoRA adapter together, so vLLM must"
                " get them merged. Set actor_rollout_ref.model.lora.merge=True."
            )
        if self._is_lora and not self.options.quantize_reference:
            raise UnsupportedError(
                "With LoRA, verl's reference policy is the actor without its adapters, so it is"
                " quantized. Leave qexport_quantize_reference at True."
            )

    def _build_fsdp_module(self, module: Any) -> Any:
        """Quantizes after sharding. Before it, only rank 0 has weights, and on the host."""
        module, options = super()._build_fsdp_module(module), self.options
        is_actor = not self.engine_config.forward_only
        if options.recipe is not None and (is_actor or options.quantize_reference):
            data = {"calibration": options.calibration, "tokenizer": self.model_config.tokenizer}
            with module.register_forward_pre_hook(self._as_verl_calls, with_kwargs=True):
                qexport.quantize(module, options.recipe, **data)
        if is_actor:
            self.export = qexport.export_for_rollout(
                module, options.keep_attrs, layout=options.layout, timeout=options.timeout
            )
            QuantizedEngine.actor = self
        return module

    def _as_verl_calls(self, module: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """Adds what verl's own forward functions need to a calibration pass."""
        ids = args[0] if args else kwargs["input_ids"]
        positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        rope = getattr(self.model_config.hf_config.get_text_config(), "rope_parameters", None)
        if "mrope_section" in (rope or {}):  # text, time, height and width
            positions = positions.expand(4, -1, -1)
        return (), {**kwargs, "input_ids": ids, "position_ids": positions, "return_dict": True}

    def get_per_tensor_param(self, **kwargs: Any) -> tuple[Any, None]:
        """verl hands the result to the rollout's adapter, which calls `send` instead."""
        return _NotForVerl(), None

    def send(self, sender: "Sender | None") -> None:
        """Every rank calls this. verl offloads the weights again afterwards."""
        self._make_current()
        options = self.options
        report = self.export.send(
            sender, bucket_size=options.bucket_size, timeout=options.timeout, delta=options.delta
        )
        # verl averages a metric over the ranks, of which only some have a sender. Rank 0 has.
        shared = [report.as_dict()]
        dist.broadcast_object_list(shared, src=0)
        self._metrics = {f"qexport/{name}": [value] for name, value in shared[0].items()}
        if self.rank == 0:
            log.log(logging.WARNING if report.notes else logging.INFO, "qexport: %s", report)

    def train_batch(self, *args: Any, **kwargs: Any) -> Any:
        """verl logs nothing of a colocated update, so its numbers go with the next step's."""
        outputs = super().train_batch(*args, **kwargs)
        if self.is_mp_src_rank_with_outputs():
            outputs["metrics"].update(self._metrics)
        return outputs

    def save_checkpoint(self, local_path: str, *args: Any, **kwargs: Any) -> None:
        if self.options.save_export:
            self._make_current()
            self.export.save(Path(local_path, EXPORT_FOLDER))
        self._leave_out_weight_amax()
        super().save_checkpoint(local_path, *args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._leave_out_weight_amax()
        super().load_checkpoint(*args, **kwargs)

    def _make_current(self) -> None:
        """Put the weights where the forward pass has them, and measure their amax there."""
        if self.is_param_offload_enabled:
            self.to(get_device_name(), model=True, optimizer=False, grad=False)
        if self.options.recipe is not None:
            qexport.recalibrate(self.module)

    def _leave_out_weight_amax(self) -> None:
        """Each update measures them afresh. Without them, verl's own tools read a checkpoint."""
        from qexport.sources import quantizers
        from qexport.sources.walk import enabled_quantizers

        for ref in enabled_quantizers(self.module):
            if ref.is_weight and quantizers.calibrates(ref.quantizer):
                for name in (quantizers.AMAX, quantizers.GLOBAL_AMAX):
                    if (amax := quantizers.attribute(ref.quantizer, name)) is not None:
                        ref.quantizer.register_buffer(name, amax, persistent=False)


class _NotForVerl:
    """What another rollout or a checkpoint engine would try to iterate."""

    def __iter__(self) -> NoReturn:
        raise UnsupportedError(ONLY_COLOCATED)


def actor() -> QuantizedEngine:
    if QuantizedEngine.actor is None:
        raise UnsupportedError(ONLY_COLOCATED)
    return QuantizedEngine.actor
