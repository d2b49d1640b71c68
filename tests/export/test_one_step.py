"""An export holds the weights of one step. A sender's calls come from another thread."""

import copy
import functools
import gc
import multiprocessing
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch

import qexport
from qexport.export import spots
from qexport.export.encoder import Encoder
from qexport.kernels.fused import FusedBatch
from qexport.sources.writers import write_under_way
from tests.support.cuda import simulator
from tests.support.exports import quantized
from tests.support.models import tiny, tokens, train
from tests.support.ranks_checks import Recorder, assert_same_tensors
from tests.support.steps import held_step, step_of, step_through_data

BUCKET = 60_000
CHANGED = "The weights changed while they were being exported"
UP_PROJ = "model.layers.1.mlp.up_proj"


@pytest.fixture(params=["by slicing", "by a table"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(spots, "_FEW_RUNS", 0 if request.param == "by a table" else 10**9)


def assert_aborts(export, change, cause="", bucket_size=BUCKET):
    sender = Recorder(send1=change)
    with pytest.raises(qexport.TransferError, match=f"{CHANGED}.*{cause}") as caught:
        export.send(sender, bucket_size=bucket_size)
    assert "commit" not in sender.calls
    assert sender.calls[-1] == "abort"
    assert "Version 1 was not committed." in caught.value.__notes__
    assert export.send(sender, bucket_size=bucket_size).version == 1
    assert_same_tensors(sender.tensors, dict(export))


def assert_commits(export, **hooks):
    sender, expected = Recorder(**hooks), dict(export)
    export.send(sender, bucket_size=BUCKET)
    assert not sender.hooks
    assert_same_tensors(sender.tensors, expected)


def with_lora(model):
    config = peft.LoraConfig(r=4, target_modules=["up_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def loading(model, **how):
    other = copy.deepcopy(model)
    step_of(other)()
    return lambda: model.load_state_dict(other.state_dict(), **how)


CHANGES = {
    "a loop": lambda model: step_of(model, foreach=False),
    "foreach": lambda model: step_of(model, foreach=True),
    "fused": lambda model: step_of(model, fused=True),
    "through .data": step_through_data,
    "load_state_dict": loading,
    "assign=True": lambda model: loading(model, assign=True),
}


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("kind", CHANGES)
def test_a_step_on_another_thread_aborts_the_send(kind):
    model = quantized("fp8_channel")
    export = qexport.export_for_rollout(model, layout="compressed-tensors")
    assert_aborts(export, CHANGES[kind](model))


def test_a_step_that_changes_one_weight_in_a_thousand_is_seen():
    """As RL's do in bf16. These tensors are large enough for most of each to go unread."""
    model = tiny(hidden_size=512, intermediate_size=1024, head_dim=128)
    export = qexport.export_for_rollout(model)
    for seed in range(10):
        buckets = export.buckets(1 << 20)
        next(buckets)
        step_through_data(model, share=1e-3, seed=seed)()
        with pytest.raises(qexport.TransferError, match=CHANGED):
            list(buckets)


def test_one_element_that_torch_writes_is_seen_and_named():
    model = tiny()
    weight = model.get_submodule(UP_PROJ).weight
    change = torch.no_grad()(lambda: weight[0, 0].add_(1))
    assert_aborts(qexport.export_for_rollout(model), change, f"{UP_PROJ}.weight was written to")


@pytest.mark.usefixtures("either_way")
def test_a_recalibration_aborts_the_send():
    model = quantized("fp8")
    model.get_submodule(UP_PROJ).weight.data[0, 0] = 3
    export = qexport.export_for_rollout(model)
    assert_aborts(export, lambda: qexport.recalibrate(model), "weight_quantizer._amax was written")


@pytest.mark.parametrize("options", [{}, {"adapter_only": True}], ids=["merged", "alone"])
def test_a_step_of_a_lora_adapter_aborts_the_send(options):
    model = with_lora(tiny(num_hidden_layers=3))
    export = qexport.export_for_rollout(model, **options)
    assert_aborts(export, step_through_data(model), "up_proj", bucket_size=1)


def test_a_step_after_a_recipe_has_measured_the_amax_aborts_the_send():
    model = tiny()
    export, sender = qexport.export_for_rollout(model, recipe="fp8_channel"), Recorder()
    sender.hooks["begin"] = step_through_data(model)
    with pytest.raises(qexport.TransferError, match=CHANGED):
        export.send(sender)
    assert sender.calls == ["begin", "abort"]
    assert all(torch.equal(a, b) for (_, a), (_, b) in zip(export, export, strict=True))


def test_a_transposed_weight_and_an_integer_buffer_are_watched():
    model = tiny()
    layer = model.get_submodule(UP_PROJ)
    layer.weight.data = layer.weight.data.T.contiguous().T
    layer.register_buffer("table", torch.arange(5))
    assert_aborts(qexport.export_for_rollout(model), lambda: layer.weight.data.mul_(2), UP_PROJ)
    assert_aborts(qexport.export_for_rollout(model), lambda: layer.table.add_(1), "table")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
def test_a_transposed_buffer_of_a_rare_dtype_is_watched(dtype):
    model, table = tiny(), torch.ones(8, 4).to(dtype)
    model.model.register_buffer("table", table.T)
    assert_aborts(qexport.export_for_rollout(model), table.view(torch.uint8).zero_, "table")


@pytest.mark.parametrize("way", ["save", "iteration", "buckets", "as_weight_source"])
def test_every_other_way_out_raises(way, tmp_path, monkeypatch):
    monkeypatch.setattr("qexport.export.stream._ITERATION_ALONE", BUCKET)
    model, finish = tiny(), Encoder.finish
    export, steps = qexport.export_for_rollout(model), [step_through_data(model)]
    use = {
        "save": lambda: export.save(tmp_path / "saved", shard_size=BUCKET),
        "iteration": lambda: dict(export),
        "buckets": lambda: list(export.buckets(BUCKET)),
        "as_weight_source": lambda: dict(export.as_weight_source()),
    }[way]
    monkeypatch.setattr(Encoder, "finish", lambda it: (finish(it), steps and steps.pop()())[0])
    with pytest.raises(qexport.TransferError, match=CHANGED):
        use()
    assert list(tmp_path.iterdir()) == []
    use()


def test_a_step_that_is_held_up_half_way_is_refused_before_the_engine_hears():
    model, sender = tiny(), Recorder()
    with held_step(step_of(model, foreach=False)):
        export = qexport.export_for_rollout(model)
        with pytest.raises(qexport.TransferError, match="Another thread is in an optimizer step"):
            export.send(sender)
        assert sender.calls == []
    assert export.send(sender).version == 1


@pytest.mark.parametrize("what", ["load_state_dict", "recalibrate"])
def test_a_load_or_a_calibration_that_is_under_way_is_refused(what):
    model, inside, release = quantized("fp8"), threading.Event(), threading.Event()
    export = qexport.export_for_rollout(model)

    def hold(*_):
        inside.set()
        assert release.wait(60)

    model.model.layers[1].register_load_state_dict_pre_hook(hold)
    model.model.layers[1].register_forward_pre_hook(hold)
    calls = {
        "load_state_dict": lambda: model.load_state_dict(quantized("fp8").state_dict()),
        "recalibrate": lambda: qexport.recalibrate(model, calibration=[tokens()]),
    }
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(calls[what])
        assert inside.wait(60)
        try:
            with pytest.raises(qexport.TransferError, match="Another thread is in"):
                export.send(Recorder())
        finally:
            release.set()
    done.result()


def test_a_step_with_a_closure_counts_once_it_writes():
    model = tiny()
    step = functools.partial(step_of(model, foreach=False), lambda: 1.0)
    with held_step(step), pytest.raises(qexport.TransferError, match="Another thread is in"):
        qexport.export_for_rollout(model).send(Recorder())


def test_looking_at_threads_that_end_meanwhile_does_not_crash():
    """A finalizer lets them run, and Python 3.11 may call one as it makes a frame object."""

    class Garbage:
        def __del__(self):
            time.sleep(1e-4)

    def look():
        gc.freeze()
        for _ in range(200):
            for _ in range(4):
                threading.Thread(target=lambda: (lambda: time.sleep(1e-4))()).start()
            gc.disable()
            garbage = Garbage()
            garbage.cycle = garbage
            del garbage
            gc.set_threshold(gc.get_count()[0] + random.randrange(12))
            gc.enable()
            write_under_way(list)
            assert gc.isenabled()

    child = multiprocessing.get_context("fork").Process(target=look, daemon=True)
    child.start()
    child.join(120)
    code = child.exitcode
    child.kill()
    assert code == 0


def test_another_models_step_is_no_reason_to_abort():
    model, critic = tiny(), tiny(seed=1)
    with held_step(step_of(critic, foreach=False)):
        assert_commits(qexport.export_for_rollout(model), send1=step_of(tiny(seed=2)))


def test_another_model_that_is_still_being_built_is_no_reason_to_abort():
    export, other = qexport.export_for_rollout(tiny()), torch.nn.Sequential(torch.nn.LazyLinear(3))
    other.register_load_state_dict_pre_hook(lambda *_: torch.ones(1))
    with held_step(lambda: other.load_state_dict({}, strict=False), "ones", skip=0):
        assert_commits(export)


def test_a_send_from_an_optimizers_closure_or_hook_commits():
    model, versions = tiny(), []
    export, optimizer = qexport.export_for_rollout(model), torch.optim.SGD(model.parameters())

    def send(*_):
        with ThreadPoolExecutor(1) as pool:
            versions.append(pool.submit(export.send, Recorder()).result().version)

    optimizer.register_step_post_hook(send)
    optimizer.step(send)
    assert versions == [1, 2]


def test_passes_on_another_thread_are_no_reason_to_abort():
    model = qexport.quantize(with_lora(tiny()), "fp8", calibration=[tokens()])
    model(input_ids=tokens())

    def passes():
        with torch.enable_grad():
            model(input_ids=tokens(), labels=tokens()).loss.backward()
        with model.disable_adapter():
            model.generate(input_ids=tokens(), max_new_tokens=2)

    assert_commits(qexport.export_for_rollout(model), begin=passes)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("how", ["new memory", "swapped", "freed and filled again"])
def test_moving_the_weights_is_no_reason_to_abort(how):
    model = train(quantized("fp8"))

    def move():
        for weight in model.parameters():
            saved = weight.data.clone()
            if how == "new memory":
                weight.data = saved
            elif how == "swapped":
                torch.utils.swap_tensors(weight, torch.nn.Parameter(saved))
            else:
                weight.untyped_storage().resize_(0)
                weight.untyped_storage().resize_(saved.nbytes)
                weight.data.copy_(saved)

    assert_commits(qexport.export_for_rollout(model), begin=move)


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("how", ["freed", "meta"])
def test_a_weight_that_has_been_read_may_be_dropped(how):
    model = tiny()
    export, first = qexport.export_for_rollout(model), model.model.embed_tokens
    expected, found = dict(export), {}
    for bucket in export.buckets(BUCKET):
        found |= {name: it.clone() for name, it in bucket.tensors()}
        if how == "freed":
            first.weight.untyped_storage().resize_(0)
        else:
            first.to("meta")
    assert_same_tensors(found, expected)


def test_an_offload_just_as_a_kernel_starts_changes_nothing(monkeypatch):
    """The kernels go by address, and the allocator may hand the old memory to anyone."""
    model, launch, others = quantized("fp8"), FusedBatch.run, []
    export = qexport.export_for_rollout(model)
    expected = dict(export)

    def offloading(batch, table, addresses):
        for weight in model.parameters():
            weight.data = weight.data.clone()
            others.append(torch.full_like(weight, 3))
        launch(batch, table, addresses)

    monkeypatch.setattr(FusedBatch, "run", offloading)
    sender = Recorder()
    export.send(sender, bucket_size=500_000)
    assert others
    assert_same_tensors(sender.tensors, expected)


def test_a_step_once_the_last_weight_is_read_changes_nothing():
    model = tiny()
    assert_commits(qexport.export_for_rollout(model), commit=step_of(model))


def test_a_model_from_inference_mode_has_no_counters_to_read():
    with torch.inference_mode():
        model = tiny().to(torch.float32)
    export = qexport.export_for_rollout(model)
    assert_aborts(export, torch.inference_mode()(lambda: model.lm_head.weight.mul_(2)))


@pytest.mark.gpu
@pytest.mark.usefixtures("either_way")
def test_on_a_gpu_a_step_aborts_and_an_offload_does_not():
    model = tiny(num_hidden_layers=1).cuda()
    export = qexport.export_for_rollout(model)
    assert_aborts(export, lambda: model.lm_head.weight.data.mul_(2), "lm_head")
    assert_commits(export, begin=model.cpu)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.usefixtures("either_way")
def test_watching_adds_no_wait_for_the_gpu_and_copies_no_weight_to_the_host(monkeypatch):
    export = qexport.export_for_rollout(tiny(num_hidden_layers=1).cuda())

    def counts():
        list(export.buckets())
        simulator.counts.clear()
        list(export.buckets())
        return simulator.totals()

    watched = counts()
    monkeypatch.setattr("qexport.export.step_guard.SpotReaders.compare", lambda *_, **__: str)
    monkeypatch.setattr(spots.SpotReader, "read", lambda self: None)
    extra = watched - counts()
    assert extra["sync"] == 0
    assert extra["d2h"] <= 8
    assert 0 < extra["launch"] < 12
