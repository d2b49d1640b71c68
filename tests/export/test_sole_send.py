"""Two exports that send to one sender at once."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import qexport
from qexport.export.saved import export_of
from tests.support.engines.workers import PLAN, Workers
from tests.support.models import tiny


def filled(value):
    return export_of(PLAN, lambda spec: torch.full(spec.shape, value))


def a_receiver(folder):
    got = {}
    receiver = qexport.Receiver(PLAN, lambda it: got.update((k, v.clone()) for k, v in it))
    return receiver, filled(1.0), filled(2.0), lambda: got.values()


def a_connection(folder):
    engine = Workers()
    held = engine.models[0]
    return qexport.connect("vllm", engine), filled(1.0), filled(2.0), lambda: held.weights.values()


def a_local_engine(folder):
    models = [tiny() for _ in range(3)]
    for value, model in enumerate(models):
        for parameter in model.parameters():
            parameter.data.fill_(value)
    start, first, second = map(qexport.export_for_rollout, models)
    engine = qexport.LocalEngine(start.save(folder))
    return engine, first, second, engine.model.parameters


@pytest.mark.parametrize("make", [a_receiver, a_connection, a_local_engine])
def test_the_second_is_refused_and_the_first_goes_on(make, tmp_path):
    sender, first, second, weights = make(tmp_path)
    send, (entered, go) = sender.send, (threading.Event() for _ in range(2))

    def slow(bucket):
        send(bucket)
        if not entered.is_set():
            entered.set()
            go.wait(60)

    def values():
        return {value for it in weights() for value in it.unique().tolist()}

    sender.send = slow
    with ThreadPoolExecutor(thread_name_prefix="first") as pool:
        sent = pool.submit(first.send, sender, bucket_size=4096)
        entered.wait(60)
        try:
            with pytest.raises(qexport.TransferError, match="another update, from the thread 'fir"):
                second.send(sender)
        finally:
            go.set()
    assert (sent.result().version, values()) == (1, {1})
    assert (second.send(sender).version, values()) == (2, {2})
