"""slime's Megatron actor, with quantizers."""

import contextlib
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from slime.backends.megatron_utils.actor import MegatronTrainRayActor

from qexport.integrations.policy.quantized import QuantizedPolicy
from qexport.integrations.slime.bridge import bridge_for
from qexport.integrations.slime.options import read_options
from qexport.integrations.slime.updater import ExportUpdater, feed
from qexport.wire.config import check_no_activations

# slime swaps each of these sets of weights into its one model. These two are not the policy's.
_UNQUANTIZED = ("ref", "teacher")


class QuantizedActor(MegatronTrainRayActor):
    """Pass it as `actor_cls` to slime's `create_training_models`."""

    weight_updater: Any
    _policy: QuantizedPolicy | None = None
    _asleep = False

    def init(self, args: Namespace, role: str, *more: Any, **named: Any) -> Any:
        if role != "actor" or args.debug_rollout_only:
            return super().init(args, role, *more, **named)
        self._options = read_options(args)
        first_rollout = super().init(args, role, *more, **named)
        bridge = bridge_for(self.hf_config.model_type, args.hf_checkpoint)
        with self._awake():
            self._switch_model("actor")  # the reference was loaded last
            self._policy = policy = QuantizedPolicy(
                self.model, self._options, self.tokenizer, hf_config=self.hf_config, bridge=bridge
            )
            check_no_activations(policy.export.plan, "SGLang")
        if self._options.transport == "slime":
            feed(self.weight_updater, policy, self._readable, self._options.bucket_size)
        else:
            version = self.weight_updater.weight_version
            self.weight_updater = ExportUpdater(args, policy, self._readable, version)
        return first_rollout

    def sleep(self) -> None:
        if self._policy is not None:
            self._policy.drop_export()
        super().sleep()
        self._asleep = True

    def wake_up(self) -> None:
        super().wake_up()
        self._asleep = False

    def compute_log_prob(self, *args: Any, **kwargs: Any) -> Any:
        if self._policy is None or self._active_model_tag not in _UNQUANTIZED:
            return super().compute_log_prob(*args, **kwargs)
        with self._policy.unquantized():
            return super().compute_log_prob(*args, **kwargs)

    def save_model(self, rollout_id: int, *args: Any, **kwargs: Any) -> None:
        if self._policy is None:
            super().save_model(rollout_id, *args, **kwargs)
            return
        with self._policy.unquantized():
            super().save_model(rollout_id, *args, **kwargs)
        if self._options.save_export:
            with self._awake():
                self._policy.save(Path(self.args.save, "quantized", f"iter_{rollout_id:07d}"))

    def _switch_model(self, target_tag: str) -> None:
        """An older actor has its own amax: the one that its rollouts were sampled under."""
        super()._switch_model(target_tag)
        if self._policy is not None and target_tag not in _UNQUANTIZED:
            self._policy.recalibrate()

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        slept = self._asleep
        if slept:
            self.wake_up()
        yield
        if slept:
            self.sleep()

    @contextlib.contextmanager
    def _readable(self) -> Iterator[None]:
        """For an update, around which slime has restored the process groups but not the memory.

        Unmapped tensors keep their size, so nothing can tell them from live ones. slime's own
        backups hold the weights, but no amax and no kernel's tables, so all is mapped again.
        """
        if not self._asleep:
            yield
            return
        from torch_memory_saver import torch_memory_saver

        assert self._policy is not None
        torch_memory_saver.resume()
        try:
            super()._switch_model("actor")  # the saver may keep no copy of the parameters
            yield
        finally:
            self._policy.drop_export()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            torch_memory_saver.pause()
