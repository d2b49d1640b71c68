"""The plug-in for slime, in a stand-in for its actor, on Megatron's own ranks."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import transformers
import yaml

from qexport import InputError, UnsupportedError
from qexport.integrations.slime.options import read_options
from tests.support.engines import serve_sglang
from tests.support.engines.cases import needs
from tests.support.frameworks import install, ray, slime, trainer
from tests.support.frameworks.trainer import gap
from tests.support.megatron import to_megatron
from tests.support.models import tiny
from tests.support.ranks import run_ranks
from tests.support.sweeps import slow_but

PAGE = (Path(__file__).parents[2] / "docs/slime.md").read_text()
INT4 = {"recipe": "int4_w4a16"}


@pytest.fixture(autouse=True)
def _slime(monkeypatch):
    install(monkeypatch, slime.modules())


def new_actor(args, role="actor", **options):
    from qexport.integrations.slime.actor import QuantizedActor

    actor = QuantizedActor()
    assert actor.init(args, role, **options) == 7
    return actor


def start_folder(model, settings, folder):
    """The original checkpoint, or what the refusal of that one says to make."""
    original = folder / "original"
    model.save_pretrained(original)
    try:
        read_options(slime.arguments(qexport=settings, hf_checkpoint=str(original)))
    except InputError as error:
        return trainer.run_export_command(re.search("`(.*)`", str(error))[1], model, folder)
    return str(original)


def job(model, settings, folder, serve, sizes, feeder=0, **changes):
    """Two steps, a checkpoint, and a second job that resumes from it."""
    tolerance = trainer.tolerance(model, settings)
    start = start_folder(model, settings, folder)

    def work():
        args = slime.arguments(
            qexport=settings,
            hf_checkpoint=start,
            save=folder / "saved",
            build=lambda: trainer.build(model, **sizes),
            engines=[(engine.url, 1, feeder)],
            sglang_admin_api_key=engine.key,
            **changes,
        )
        plain = args.build()
        unquantized = trainer.forward(plain)
        trainer.step(plain)
        reference, history = trainer.forward(plain), []

        def rollout_and_step(actor):
            actor.update_weights()
            served = engine.logprobs() if dist.get_rank() == feeder else None
            trained, metrics = actor.train()
            assert torch.equal(trained["ref"], reference) or args.load
            if served is not None:
                assert gap(served, trained["actor"]) < tolerance
                assert metrics["qexport/bytes_sent"] > 0
                assert metrics["qexport/clipped"] == 0
            if history and not args.load:
                assert torch.equal(trained["old_actor"], history[-1])
            history.append(trained["actor"])
            return trained["actor"]

        actor = new_actor(args, with_ref=True)
        first, second = rollout_and_step(actor), rollout_and_step(actor)
        assert gap(first, unquantized) > 0.02
        assert gap(first, second) > 0.3
        assert actor.weight_updater.weight_version == 2
        actor.save_model(1)
        third = rollout_and_step(actor)
        saved = trainer.InProcess(args.save / "quantized/iter_0000001")
        assert gap(saved.logprobs(), third) < tolerance

        if args.offload_train:
            actor.wake_up()  # the saver is the process's
        args.load = args.save / "iter_0000001"
        resumed = rollout_and_step(new_actor(args, with_ref=True))
        # The activations' amax is measured again.
        assert torch.equal(resumed, third) or "calibration" in settings

    with serve(start) as engine:
        run_ranks(2, work)


@pytest.mark.parametrize(
    ("family", "sizes", "colocate"),
    [
        ("qwen3", {"pp": 2}, True),
        ("qwen3_moe", {"ep": 2}, True),
        pytest.param("qwen3", {"tp": 2}, True, marks=pytest.mark.slow),
        pytest.param("qwen3", {}, False, marks=pytest.mark.slow),
    ],
)
def test_the_engine_serves_the_actor(family, sizes, colocate, tmp_path, monkeypatch):
    job(
        trainer.in_fp32(family),
        INT4 | {"layout": "compressed-tensors"},
        tmp_path,
        lambda folder: trainer.in_process(monkeypatch, folder),
        sizes,
        colocate=colocate,
        offload_train=colocate,
    )


@needs("sglang")[0]
@needs("sglang")[1]
@pytest.mark.parametrize(
    ("colocate", "packed"), slow_but([(True, False), (True, True), (False, False)], (True, False))
)
def test_sglang_serves_the_actor(colocate, packed, tmp_path):
    model, settings = trainer.in_fp32("qwen3"), INT4
    if packed:  # SGLang takes this layout in 16 bits only
        model, settings = tiny("qwen3"), {"recipe": "fp8", "layout": "modelopt"}
        settings["calibration"] = trainer.calibration_file(tmp_path)
    if not colocate:
        settings = settings | {"transport": "broadcast"}
    job(
        model,
        settings,
        tmp_path,
        lambda folder: serve_sglang(folder, dtype=str(model.dtype).removeprefix("torch.")),
        {"tp": 2} if colocate else {"pp": 2},
        feeder=int(colocate),
        colocate=colocate,
        offload_train=colocate,
    )


def test_only_the_rollouts_are_quantized(tmp_path, monkeypatch):
    """The engine serves what a quantized actor computes, and this actor stays a plain one."""
    model, settings = trainer.in_fp32("qwen3"), INT4 | {"layout": "compressed-tensors"}
    start = start_folder(model, settings, tmp_path)

    def work():
        args = slime.arguments(
            qexport=settings | {"rollout_only": True},
            hf_checkpoint=start,
            save=tmp_path / "saved",
            build=lambda: trainer.build(model, pp=2),
            engines=[(None, 1, 0)],
            colocate=True,
            offload_train=True,
        )
        expected = trainer.plain_and_quantized(lambda: to_megatron(model, pp=2), "int4_w4a16")
        actor = new_actor(args, with_ref=True)
        for plain, quantized in expected:
            actor.update_weights()
            assert dist.get_rank() or gap(engine.logprobs(), quantized) < 1e-4
            assert torch.equal(actor.train()[0]["actor"], plain)
        actor.save_model(1)
        assert (args.save / "quantized/iter_0000001/config.json").is_file()

    with trainer.in_process(monkeypatch, start) as engine:
        run_ranks(2, work)


def test_slimes_own_transport_gets_the_folded_weights(tmp_path):
    model = trainer.in_fp32("qwen3")
    model.config.save_pretrained(tmp_path)

    def work():
        args = slime.arguments(
            qexport=INT4 | {"transport": "slime", "bucket_size": 100_000},
            hf_checkpoint=tmp_path,
            build=lambda: trainer.build(model, tp=2),
            engines=[(None, 2, 0)],
        )
        actor, engine = new_actor(args), trainer.in_fp32("qwen3")
        for _ in range(2):
            actor.update_weights()
            engine.load_state_dict(actor.weight_updater.sent)
            assert (
                gap(trainer.logprobs(engine(trainer.IDS).logits), actor.train()[0]["actor"]) < 1e-4
            )

        actor.wake_up()
        args.qexport["recipe"] = "fp8_channel"
        with pytest.raises(UnsupportedError, match="activation"):
            new_actor(args)

    run_ranks(2, work)


def test_an_engine_that_could_not_take_the_export_is_refused(tmp_path, monkeypatch):
    args = slime.arguments(qexport=INT4, hf_checkpoint=tmp_path)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "0.5.15.post1")
    with pytest.raises(UnsupportedError, match="transport: slime"):
        read_options(args)
    args.qexport = INT4 | {"transport": "slime"}
    read_options(args)
    (tmp_path / "config.json").write_text('{"quantization_config": {}}')
    with pytest.raises(InputError, match="Pass the unquantized model"):
        read_options(args)


def test_a_critic_is_left_alone(tmp_path):
    model = tiny()
    model.config.save_pretrained(tmp_path)

    def work():
        args = slime.arguments(
            qexport=INT4,
            hf_checkpoint=tmp_path,
            offload_train=False,
            build=lambda: trainer.build(model),
        )
        expected = trainer.forward(args.build())
        assert torch.equal(new_actor(args, "critic").compute_log_prob(), expected)

    run_ranks(1, work)


@pytest.mark.parametrize(
    ("colocate", "expected"),
    [
        (True, {0: (["a", "c"], True, True), 2: (["b"], True, False)}),
        (False, {0: (["a", "b", "c"], False, True)}),
    ],
)
def test_each_server_has_one_rank_that_feeds_it(colocate, expected, monkeypatch):
    from qexport.integrations.slime.updater import ExportUpdater

    def connect(engine, urls, shares_gpu, on_one_node, **_):
        if urls:
            found[dist.get_rank()] = (urls, shares_gpu, on_one_node)

    found, args = {}, slime.arguments(colocate=colocate, num_gpus_per_node=2)
    engines = [ray.Handle(SimpleNamespace(get_url=lambda it=it: it)) for it in "abc"]
    monkeypatch.setattr(dist, "get_world_size", lambda: 6)
    for rank in range(6):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        updater = ExportUpdater(args, SimpleNamespace(connect=connect), None, 0)
        updater.connect_rollout_engines(engines, None, [2, 4, 2], [0, 2, 6])
    assert found == expected


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"qexport": None}, InputError, "--custom-config-path: The job names no recipe"),
        ({"qexport": INT4 | {"layuot": "fp8"}}, InputError, "Did you mean 'layout'"),
        ({"qexport": INT4 | {"timeout": 0}}, InputError, "qexport.timeout is 0"),
        ({"qexport": {"recipe": "int4_awq"}}, UnsupportedError, "algorithm is max"),
        ({"update_weight_transport": "disk"}, UnsupportedError, "--update-weight-transport"),
        ({"update_weight_mode": "delta"}, UnsupportedError, "--update-weight-mode"),
        ({"qexport": INT4 | {"transport": "slime"}, "colocate": False}, UnsupportedError, "only"),
        ({"release_train": True}, UnsupportedError, "--release-train"),
        ({"fp8": "e4m3"}, UnsupportedError, "--fp8-format"),
        ({"check_weight_update_equal": True}, UnsupportedError, "Leave it out"),
        (
            {"enable_mtp_training": True, "sglang_speculative_algorithm": "EAGLE"},
            UnsupportedError,
            "draft model",
        ),
        ({"qexport": INT4 | {"layout": "fp8"}, "save_hf": "out"}, UnsupportedError, "--save-hf"),
    ],
)
def test_refusals_come_before_the_model_is_built(changes, kind, message):
    with pytest.raises(kind, match=message):
        new_actor(slime.arguments(**{"qexport": INT4} | changes))


@pytest.mark.parametrize("kind", ["INT4", "NVFP4"])
def test_slimes_own_qat_is_refused(kind, tmp_path, monkeypatch):
    flag = f"OPEN_TRAINING_{kind}_FAKE_QAT_FLAG"
    args = slime.arguments(qexport=INT4, hf_checkpoint=tmp_path)
    monkeypatch.setenv(flag, "0")
    read_options(args)
    monkeypatch.setenv(flag, "1")
    with pytest.raises(UnsupportedError, match=flag):
        new_actor(args)


def test_another_family_is_refused_without_megatron_bridge(tmp_path, monkeypatch):
    model = tiny()
    transformers.AutoConfig.for_model("exaone4").save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "megatron.bridge", SimpleNamespace())

    def work():
        args = slime.arguments(
            qexport=INT4, hf_checkpoint=tmp_path, build=lambda: trainer.build(model)
        )
        with pytest.raises(UnsupportedError, match=r"not for exaone4.*install.*megatron-bridge"):
            new_actor(args)

    run_ranks(1, work)


def test_the_manuals_settings_and_the_launcher(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"quantization_config": {}}')
    settings = yaml.safe_load(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    assert read_options(slime.arguments(hf_checkpoint=tmp_path, **settings)).layout != "folded"

    script = tmp_path / "train.py"
    script.write_text(
        "import sys\n"
        "from slime.ray.placement_group import create_training_models\n"
        "if __name__ == '__main__':\n"
        "    sys.exit(f'{type(create_training_models(1, 2, 3)).__name__} {sys.argv[1:]}')"
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    for argv, message in [([str(script)], r"QuantizedActor \['--colocate'\]"), ([], "script")]:
        monkeypatch.setattr(sys, "argv", ["-m", *argv, "--colocate"])
        with pytest.raises(SystemExit, match=message):
            runpy.run_module("qexport.integrations.slime", run_name="__main__")
