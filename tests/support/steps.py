"""Optimizer steps that are ready to be taken at any moment, on any thread."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.overrides import TorchFunctionMode


def step_of(model, **kind):
    trainable = [it for it in model.parameters() if it.requires_grad]
    for parameter in trainable:
        parameter.grad = torch.ones_like(parameter)
    return torch.optim.AdamW(trainable, lr=1e-3, **kind).step


def step_through_data(model, share=0.01, seed=0):
    """As trainers with fp32 masters write: `_version` stays, and few values move, by one bit."""
    random = torch.Generator().manual_seed(seed)

    def step():
        for parameter in (it for it in model.parameters() if it.requires_grad):
            values = getattr(parameter, "_local_tensor", parameter).data.view(-1)
            bits = values.view({2: torch.int16, 4: torch.int32}[values.element_size()])
            bits ^= (torch.rand(len(bits), generator=random) < share).to(bits.dtype)

    return step


@contextlib.contextmanager
def held_step(step, at="addcdiv_", skip=5):
    """Inside, `step` stands still on another thread, at a call of the torch function `at`."""
    inside, release, calls = threading.Event(), threading.Event(), []

    class Holding(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == at and len(calls) <= skip:
                calls.append(func)
                if len(calls) > skip:
                    inside.set()
                    assert release.wait(120)
            return func(*args, **(kwargs or {}))

    def run():
        with Holding():
            step()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(run)
        done.add_done_callback(lambda _: inside.set())
        try:
            assert inside.wait(120)
            assert not done.done(), done.exception()
            yield
        finally:
            release.set()
    done.result()
