"""What the FSDP and Megatron trainers share: the options, and the actor's export."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

import torch.distributed as dist
from verl.utils.device import get_device_name
from verl.workers.engine import BaseEngine

import qexport
from qexport.errors import UnsupportedError
from qexport.integrations.verl.options import PREFIX, read_options

if TYPE_CHECKING:
    from qexport.export.export import Export
    from qexport.wire.sender import Sender

log = logging.getLogger(__name__)

EXPORT_FOLDER = "quantized"
ONLY_COLOCATED = (
    "qexport's plug-in updates a colocated vLLM from an FSDP, FSDP2 or Megatron actor. Set"
    " actor_rollout_ref.actor.strategy=fsdp2 or fsdp, or model_engine=megatron; set"
    " actor_rollout_ref.rollout.name=vllm and"
    " actor_rollout_ref.rollout.checkpoint_engine.backend=naive; and give vLLM the actor's GPUs."
)


class QuantizedTrainer(BaseEngine):
    """Goes before one of verl's engines, among a class's bases.

    Attributes:
        actor: The one in this process, for the rollout's adapter and server to find.
    """

    actor: ClassVar["QuantizedTrainer | None"] = None
    export: "Export"

    def __init__(self, model_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(model_config, *args, **kwargs)
        self.options = read_options(model_config.override_config)
        self._metrics: dict[str, list[float]] = {}
        # verl has copied the settings into the model's config, which engines and checkpoints get.
        for key in [key for key in vars(model_config.hf_config) if key.startswith(PREFIX)]:
            delattr(model_config.hf_config, key)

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
        if dist.get_rank() == 0:
            log.log(logging.WARNING if report.notes else logging.INFO, "qexport: %s", report)

    def train_batch(self, *args: Any, **kwargs: Any) -> Any:
        """verl logs nothing of a colocated update, so its numbers go with the next step's."""
        outputs = super().train_batch(*args, **kwargs)
        if self.is_mp_src_rank_with_outputs():
            outputs["metrics"].update(self._metrics)
        return outputs

    def _own_recipe(self) -> str | None:
        """The one that this engine's model is quantized with, as actor or as reference policy."""
        is_plain = self.engine_config.forward_only and not self.options.quantize_reference
        return None if is_plain else self.options.training_recipe

    def _become_actor(self, module: Any, calibration: Any, **source: Any) -> None:
        """`source` has the arguments of `export_for_rollout` that describe the model."""
        arguments = self.options.export_arguments(calibration, self.model_config.tokenizer)
        self.export = qexport.export_for_rollout(module, **arguments, **source)
        QuantizedTrainer.actor = self

    def _save_export(self, checkpoint: str) -> None:
        if self.options.save_export:
            self._make_current()
            self.export.save(Path(checkpoint, EXPORT_FOLDER), self.model_config.get_processor())

    def _make_current(self) -> None:
        """Put the weights where the forward pass has them, and measure their amax there."""
        if self.is_param_offload_enabled:
            self.to(get_device_name(), model=True, optimizer=False, grad=False)
        if self.options.training_recipe is not None:
            qexport.recalibrate(self.module)


class _NotForVerl:
    """What another rollout or a checkpoint engine would try to iterate."""

    def __iter__(self) -> NoReturn:
        raise UnsupportedError(ONLY_COLOCATED)


def actor() -> QuantizedTrainer:
    if QuantizedTrainer.actor is None:
        raise UnsupportedError(ONLY_COLOCATED)
    return QuantizedTrainer.actor
