"""slime's actor: one model into which it swaps several sets of weights, and which it unmaps."""

import contextlib
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers

from tests.support.frameworks import ray, trainer
from tests.support.frameworks.slime_groups import ReloadableGroups


class MemorySaver:
    """Paused tensors keep their size and hold NaN. As in slime, parameters have no backup here."""

    def __init__(self):
        self.chunks, self.backups = [], None

    def pause(self):
        assert self.backups is None, "paused twice"
        modules = [it for chunk in self.chunks for it in chunk.module.modules()]
        others = [it for module in modules for it in module.buffers(recurse=False)]
        self.backups = [(it, it.clone()) for it in others if it.is_floating_point()]
        parameters = [it for chunk in self.chunks for it in chunk.parameters()]
        for tensor in (*parameters, *(it for it, _ in self.backups)):
            tensor.data.fill_(torch.nan)

    def resume(self):
        assert self.backups is not None, "resumed twice"
        for tensor, backup in self.backups:
            tensor.data.copy_(backup)
        self.backups = None


class OwnUpdater:
    """slime's, for colocated servers. It keeps what it would have sent."""

    def __init__(self):
        self.weight_version, self._hf_weight_iterator = 0, SimpleNamespace()

    def connect_rollout_engines(self, *args, **kwargs):
        pass

    def update_weights(self):
        chunks = list(self._hf_weight_iterator.get_hf_weight_chunks({}, param_info_buckets=None))
        self.sent = dict(pair for chunk in chunks for pair in chunk)

    def pop_metrics(self):
        return {}


def arguments(**changes):
    """`build` and `engines` are the stand-in's own: the model's maker, and (URL, GPUs, first)."""
    defaults = {
        "colocate": True,
        "offload_train": True,
        "debug_rollout_only": False,
        "num_gpus_per_node": 8,
        "load": None,
    }
    return Namespace(**defaults | changes)


def modules():
    saver, groups = MemorySaver(), ReloadableGroups()

    class Actor:
        def init(self, args, role, with_ref=False):
            groups.start()
            self.args, self.tokenizer = args, None
            self.hf_config = transformers.AutoConfig.from_pretrained(args.hf_checkpoint)
            self.model = saver.chunks = args.build()
            if args.load:
                trainer.load(self.model, args.load)
            self._weights, self._engines_are_new = {}, True
            self._back_up("actor")
            if with_ref:
                trainer.step(self.model)  # another checkpoint, which stays in the model
                self._back_up("ref")
            self.weight_updater = OwnUpdater()
            if args.offload_train:
                self._switch_model("actor")
                self.sleep()
            return 7

        def sleep(self):
            groups.destroy()
            saver.pause()

        def wake_up(self):
            saver.resume()
            groups.reload()
            self._switch_model("actor")

        def compute_log_prob(self):
            return trainer.forward(self.model)

        def train(self):
            """Returns each model's log-probs before the step, and the last update's metrics."""
            with self._woken():
                found = {}
                for tag in sorted(self._weights, reverse=True):
                    self._switch_model(tag)
                    found[tag] = self.compute_log_prob()
                for chunk in self.model:
                    chunk.disable_forward_pre_hook()
                    chunk.enable_forward_pre_hook()
                self._back_up("old_actor")
                trainer.step(self.model)
                self._back_up("actor")
            return found, self.weight_updater.pop_metrics()

        def save_model(self, rollout_id, force_sync=False):
            with self._woken():
                trainer.save(self.model, Path(self.args.save, f"iter_{rollout_id:07d}"))

        def update_weights(self):
            if self.args.offload_train:
                groups.reload()
            if self._engines_are_new:
                urls, counts, offsets = zip(*self.args.engines, strict=True)
                engines = [ray.Handle(SimpleNamespace(get_url=lambda it=it: it)) for it in urls]
                self.weight_updater.connect_rollout_engines(
                    engines,
                    None,
                    engine_gpu_counts=counts,
                    engine_gpu_offsets=offsets,
                    engine_parallel_configs=None,
                )
                self._engines_are_new = False
            self.weight_updater.update_weights()
            assert (saver.backups is not None) == self.args.offload_train
            if self.args.offload_train:
                groups.destroy()

        def _switch_model(self, target_tag):
            for parameter, value in self._weights[target_tag]:
                parameter.data.copy_(value)
            self._active_model_tag = target_tag

        def _back_up(self, tag):
            parameters = [it for chunk in self.model for it in chunk.parameters()]
            self._weights[tag] = [(it, it.detach().clone()) for it in parameters]
            self._active_model_tag = tag

        @contextlib.contextmanager
        def _woken(self):
            if self.args.offload_train:
                self.wake_up()
            yield
            if self.args.offload_train:
                self.sleep()

    return ray.modules() | {
        "slime.backends.megatron_utils.actor": {"MegatronTrainRayActor": Actor},
        "slime.ray.placement_group": {
            "create_training_models": lambda args, pgs, manager, actor_cls=Actor: actor_cls()
        },
        "torch_memory_saver": {"torch_memory_saver": saver},
    }
