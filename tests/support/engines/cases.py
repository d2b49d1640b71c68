"""Two versions of a model to send, and what to compare an engine's log-probs with."""

import contextlib
import copy
import threading

import pytest
import torch
from safetensors.torch import load_file

import qexport
from tests.support.engines.processes import LIBRARIES, on_test_bed, vllm_release, why_missing
from tests.support.engines.programs.without_cuda import describe
from tests.support.engines.servers import PROMPT
from tests.support.exports import calibrate

SMALL_BUCKETS = 200_000


def needs(engine):
    reason = why_missing(engine)
    return [pytest.mark.engine, pytest.mark.skipif(reason is not None, reason=str(reason))]


def needs_release(*oldest):
    if vllm_release() < oldest:
        pytest.skip("needs vLLM {}.{}".format(*oldest))


def packed_for_two_workers():
    """A recipe whose packed form this vLLM can reload on a CPU, split by rows and by columns."""
    return "int8_w8a8" if vllm_release() >= (0, 35) else "int4_w4a16"


@torch.no_grad()
def changed(model, quantized=True, seed=1):
    """A copy in which every weight and every amax is another."""
    other, generator = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in other.parameters():
        columns = torch.randn(parameter.shape[-1], generator=generator)
        parameter.mul_(1.2 + 0.3 * columns)
    if quantized:
        qexport.recalibrate(other, calibration=calibrate)
    return other


@torch.no_grad()
def trainer_logprobs(model, prompt=PROMPT):
    ids = torch.tensor([prompt])
    logprobs = model(input_ids=ids).logits[0, :-1].float().log_softmax(-1)
    return logprobs.gather(1, ids[0, 1:, None])[:, 0].tolist()


def distance(ours, theirs):
    return (torch.tensor(ours) - torch.tensor(theirs)).abs().mean().item()


@contextlib.contextmanager
def watching(server):
    """Asks for log-probs again and again, and yields the list of answers."""
    seen, errors, done = [], [], threading.Event()

    def ask():
        try:
            while not done.wait(0.01):
                seen.append(server.logprobs())
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    try:
        yield seen
    finally:
        done.set()
    thread.join(60)
    assert not thread.is_alive()
    assert not errors


def needs_classes():
    absent = not (LIBRARIES.is_dir() and on_test_bed("vllm"))
    reason = "LMDeploy's and ms-swift's classes come with the CPU engines; run `make engines`"
    return [pytest.mark.engine, pytest.mark.skipif(absent, reason=reason)]


def saved_tensors(folder):
    """What an engine would read from a checkpoint, as the recording models describe it."""
    files = (load_file(path) for path in folder.glob("*.safetensors"))
    return {name: describe(tensor) for file in files for name, tensor in file.items()}
