"""Every GRPO example for two steps, on a tiny model with SmolLM2's tokenizer."""

import contextlib
import json
import shutil
import socket
from argparse import Namespace

import pytest
import torch
import transformers
import trl.trainer.grpo_trainer  # noqa: F401  imported once, before the ranks fork

import qexport
from qexport.engines.sampling import Completion
from tests.support import engines, makers, megatron_cpu
from tests.support.cuda import simulator
from tests.support.examples import EXAMPLES, column, command, digit_model, movement, run, train
from tests.support.shrink import shrunk_folder
from tests.support.sweeps import slow, slow_but

megatron_cpu.load_modelopt_plugin()


@pytest.fixture(scope="module")
def alone(model, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    return out, train("grpo.py", model, out)


def test_one_process(model, alone):
    out, rows = alone
    assert max(column(rows, "mismatch_kl")) < 1e-9
    assert 0 < rows[0]["reward"] < 1
    assert movement(model, out).abs().max() > 1e-3
    config = json.loads((out / "final/config.json").read_text())
    assert config["quantization_config"]["format"] == "nvfp4-pack-quantized"


@pytest.mark.parametrize(
    ("script", "arguments"),
    [
        ("grpo_fsdp.py", ("--micro-batch=6", "--gradient-checkpointing")),
        ("grpo_megatron.py", ()),
        ("grpo_megatron.py", ("--pp=1",)),
        pytest.param("grpo_megatron.py", ("--tp=2", "--pp=1"), marks=pytest.mark.slow),
    ],
)
def test_two_ranks_take_the_steps_of_one_process(model, alone, tmp_path, script, arguments):
    rows = train(script, model, tmp_path, *arguments, ranks=2)
    assert max(column(rows, "mismatch_kl")) < 1e-9
    assert max(column(rows, "logprob_gap")) < 1e-4
    assert rows[0]["reward"] == alone[1][0]["reward"]
    ours, theirs = movement(model, tmp_path), movement(model, alone[0])
    assert torch.cosine_similarity(ours, theirs, dim=0) > 0.99


@pytest.mark.slow
def test_megatron_with_biases_and_a_recipe_that_needs_data(tmp_path):
    model = digit_model(tmp_path / "model", "qwen2")
    rows = train("grpo_megatron.py", model, tmp_path, "--recipe=fp8", "--layout=fp8", ranks=2)
    assert max(column(rows, "mismatch_kl")) < 1e-3


def test_trl(model, tmp_path):
    rows = train("grpo_trl.py", model, tmp_path, "--recipe=int4_w4a16", ranks=1)
    assert max(column(rows, "mismatch_kl")) < 1e-9
    assert movement(model, tmp_path).abs().max() > 1e-3


def test_packed_deltas(model, alone, tmp_path):
    rows = train("grpo.py", model, tmp_path, "--layout=modelopt", "--delta", "--lr=1e-9")
    assert max(column(rows, "mismatch_kl")) < 1e-9
    assert rows[1]["bytes_sent"] < alone[1][1]["bytes_sent"] / 4


def test_micro_batches_add_up_to_the_batchs_gradient(model):
    """The reference is each completion on its own, with no padding."""
    from rl import objective

    policy = transformers.AutoModelForCausalLM.from_pretrained(model)
    prompts = [[5, 6, 7, 8], [9], [10, 11], [12], [13, 14, 15]]
    answers = [[20], [21, 22, 23], [24, 25], [26], [27, 28, 29, 30]]
    batch = qexport.Rollouts.of(prompts, [Completion(it, [-99.0] * len(it)) for it in answers])
    advantages, expected = torch.tensor([1.0, -2.0, 0.5, 3.0, -1.0]), []
    for prompt, answer, advantage in zip(prompts, answers, advantages, strict=True):
        logprobs = policy(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
        expected.append(logprobs.log_softmax(-1)[range(len(answer)), answer])
        (-objective.LARGEST_RATIO * advantage * expected[-1].sum() / len(prompts)).backward()
    gradients = [it.grad for it in policy.parameters()]
    policy.zero_grad()

    options = Namespace(micro_batch=2, dtype=torch.float32, device=torch.device("cpu"))
    logprobs = objective.backward(policy, batch, advantages, options)
    torch.testing.assert_close(logprobs[batch.mask], torch.cat(expected))
    found = [it.grad for it in policy.parameters()]
    torch.testing.assert_close(found, gradients, atol=1e-3, rtol=1e-3)


def test_gradient_checkpointing_recomputes_and_leaves_dropout_off(model):
    from rl import policy

    options = Namespace(model=model, gradient_checkpointing=True, device="cpu")
    loaded, calls = policy.load(options), []
    attention = loaded.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda module, _: calls.append(module.training))
    loaded(torch.tensor([[1, 2]]), use_cache=False).logits.sum().backward()
    assert calls == [False, False]


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    slow_but(
        [
            ("mistral3", {"text_config": {"vocab_size": 49152}}, ["--recipe=int4_w4a16"]),
            ("gpt_oss", {"vocab_size": 49152}, ["--recipe=mxfp4_experts", "--layout=mxfp4"]),
        ],
        ("mistral3",),
    ),
)
def test_a_model_of_another_kind(model, tmp_path, family, settings, flags):
    folder = shutil.copytree(shrunk_folder(family, tied=True, **settings), tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    flags = (*flags, "--model", folder, "--save-every=0")

    (row,) = train("grpo.py", model, tmp_path / "out", *flags, steps=1)

    assert row["mismatch_kl"] < 1e-6


def test_a_run_goes_on_from_anothers_final_checkpoint(model, alone, tmp_path):
    final = alone[0] / "final"
    train("grpo.py", model, tmp_path, "--model", final, "--recipe=none", "--save-every=0", steps=1)
    started = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start").state_dict()
    trained = transformers.AutoModelForCausalLM.from_pretrained(
        final, quantization_config=transformers.CompressedTensorsConfig(run_compressed=False)
    )
    for name, weight in started.items():
        torch.testing.assert_close(weight.bfloat16(), trained.state_dict()[name], atol=0, rtol=0.01)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("mode", ["--delta", *slow("--rollouts-only")])
def test_a_quantized_checkpoint_as_model_and_recipe_keeps_its_codes(model, alone, tmp_path, mode):
    first = alone[0] / "final"
    flags = ("--model", first, "--recipe", first, "--lr=1e-12", "--save-every=0", mode)
    train("grpo.py", model, tmp_path, *flags, steps=1)
    folders = (tmp_path / "final", first)
    # The step gives some zeros another sign, so the codes are compared as values.
    assert all("packed" in name for name in makers.differing(*map(makers.read, folders)))
    ours, theirs = (dict(makers.by_transformers(it).named_parameters()) for it in folders)
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_recipe_that_only_folds_ends_folded(model, tmp_path, capsys):
    recipe = tmp_path / "int3.yaml"
    recipe.write_text(
        "algorithm: max\nquant_cfg:\n- {quantizer_name: '*', enable: false}\n"
        "- {quantizer_name: '*mlp*weight_quantizer', cfg: {num_bits: 3, axis: 0}}\n"
    )
    rows = train("grpo.py", model, tmp_path, "--recipe", recipe, "--layout=folded", steps=1)
    assert rows[0]["mismatch_kl"] < 1e-9
    assert "final/ will be folded" in capsys.readouterr().out
    final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert max(len(row.unique()) for row in final.model.layers[0].mlp.up_proj.weight) == 7


@pytest.mark.slow
def test_a_run_goes_on_from_a_folded_export_with_activations(model, tmp_path):
    train("grpo.py", model, tmp_path / "a", "--recipe=fp8", steps=1)
    rows = train("grpo.py", model, tmp_path / "b", "--model", tmp_path / "a/start", steps=1)
    assert rows[0]["mismatch_kl"] < 1e-9


@pytest.mark.slow
def test_two_ranks_quantize_the_rollouts_alone(model, tmp_path):
    one = train("grpo.py", model, tmp_path / "one", "--rollouts-only")
    two = train("grpo.py", model, tmp_path / "two", "--rollouts-only", ranks=2)
    assert column(two, "mismatch_kl") == pytest.approx(column(one, "mismatch_kl"), rel=0.05)


@pytest.mark.gpu
@pytest.mark.slow
def test_on_a_gpu_it_trains_in_bf16_and_resumes(model, tmp_path, monkeypatch):
    if simulator.installed():  # it has no random generator of its own
        on_host = torch.Generator
        monkeypatch.setattr(torch, "Generator", lambda device=None: on_host())
    flags = ("--recipe=int4_w4a16", "--prompts=2", "--samples=4", "--micro-batch=4", "--resume")
    for steps in (1, 2):
        rows = train("grpo.py", model, tmp_path, *flags, "--gradient-checkpointing", steps=steps)
    assert max(column(rows, "mismatch_kl")) < 2e-3
    assert movement(model, tmp_path).abs().max() > 1e-3
    options = json.loads((tmp_path / "summary.json").read_text())["options"]
    assert (options["device"], options["dtype"]) == ("cuda:0", "torch.bfloat16")


def test_the_servers_flags_on_gpus():
    from rl import servers

    options = Namespace(engine="vllm", server_gpus="6,7", server_memory=0.8)
    options.device, options.server_options = torch.device("cuda"), {"--max-num-seqs": 512}
    flags = engines.servers.VLLM_OPTIONS | servers.flags(options, longest=4096)
    assert {name: value for name, value in flags.items() if value is not None} == {
        "max_model_len": 4096,
        "max_num_seqs": 512,
        "gpu_memory_utilization": 0.8,
        "tensor_parallel_size": 2,
        "skip_tokenizer_init": True,
        "weight_transfer_config": {"backend": "qexport"},
    }


def test_the_comparison(model, alone, tmp_path, capsys):
    full = train("grpo.py", model, tmp_path / "full", "--full-precision-trainer")
    plain = train("grpo.py", model, tmp_path / "plain", "--recipe=none")
    assert max(column(plain, "mismatch_kl")) < 1e-9 < 1e-6 < min(column(full, "mismatch_kl"))
    capsys.readouterr()
    run("compare.py", alone[0], tmp_path / "full", tmp_path / "plain", "--plot", tmp_path / "a.png")
    assert [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()[2:]] == [
        "| nvfp4_w4a16, QAT",
        "| nvfp4_w4a16, rollouts only",
        "| fp32",
    ]
    assert (tmp_path / "a.png").stat().st_size > 1000


@pytest.mark.parametrize(
    ("script", "arguments", "message"),
    [
        ("grpo.py", ["--engine=vllm"], "either --url or --serve"),
        ("grpo.py", ["--serve"], "local takes neither"),
        ("grpo.py", ["--steps=0"], "at least 1"),
        ("grpo.py", ["--prompts=100000"], "--prompts"),
        ("grpo.py", ["--recipe=nvfp5"], "nvfp5"),
        ("grpo.py", ["--layout=fp8"], "cannot be packed"),
        ("grpo.py", [f"--model={EXAMPLES}"], "--model"),
        ("grpo.py", ["--resume", "--overwrite"], "either --resume or --overwrite"),
        ("grpo.py", ["--server-gpus=1"], "are for --serve"),
        ("grpo.py", ["--template-options=[1]"], "JSON object"),
        ("grpo.py", ["--data=nothing.jsonl"], "is no file"),
        ("grpo_fsdp.py", [], "torchrun"),
    ],
)
def test_mistakes_end_in_one_line(model, tmp_path, capsys, script, arguments, message):
    with pytest.raises(SystemExit) as ended:
        run(*command(script, model, tmp_path), *arguments)
    assert message in f"{ended.value.code} {capsys.readouterr().err.splitlines()[-1:]}"
    assert not (tmp_path / "metrics.jsonl").exists()


def test_without_a_server_it_says_how_to_start_one(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rl.servers.WAIT_SECONDS", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(SystemExit, match="Cannot connect"):
            run(*command("grpo.py", model, tmp_path), "--engine=vllm", "--url", url)
    assert f"vllm serve {tmp_path / 'start'} --host 127.0.0.1" in capsys.readouterr().out
    assert (tmp_path / "start/config.json").is_file()


@pytest.mark.engine
@pytest.mark.parametrize("split", ["--pp=1", *slow("--pp=2", "--pp=1 --tp=2")])
def test_vllm_follows_megatron(model, tmp_path, monkeypatch, split):
    """At `--pp=1` each rank steps half of the weights, and Megatron defers gathering the rest."""
    from rl import rollouts

    if reason := engines.why_missing("vllm"):
        pytest.skip(reason)
    collect = rollouts.collect

    def collect_and_keep(engine, task, options, step):
        batch, rewards = collect(engine, task, options, step)
        if engine is not None:
            torch.save(batch, tmp_path / f"batch{step}")
        return batch, rewards

    monkeypatch.setattr(rollouts, "collect", collect_and_keep)
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")  # as torchrun does
    arguments = ("--engine=vllm", "--serve", "--lr=1e-2", *split.split())
    rows = train("grpo_megatron.py", model, tmp_path, *arguments, ranks=2, steps=3)
    assert movement(model, tmp_path).abs().max() > 1e-2

    # The gaps that a trainer would have had which never moved, by Transformers.
    unmoved, gaps = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start"), []
    for step in range(3):
        batch = torch.load(tmp_path / f"batch{step}", weights_only=False)
        gaps.append(rollouts.gap(batch, batch.score(unmoved(batch.inputs).logits)))
    assert max(gaps[0], *column(rows, "logprob_gap")) < 0.05 < 0.5 < min(gaps[1:])


@pytest.mark.engine
@pytest.mark.parametrize("name", ["vllm", *slow("sglang")])
def test_a_real_server(tmp_path, monkeypatch, name):
    """The example, and then the mismatch report for weights that the server has not had."""
    if reason := engines.why_missing(name):
        pytest.skip(reason)
    folder = digit_model(tmp_path / "model", "qwen3")
    policy = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    export = qexport.export_for_rollout(qexport.quantize(policy, "nvfp4_w4a16"))
    serve = getattr(engines, f"serve_{name}")
    with serve(export.save(tmp_path / "served")) as server, contextlib.ExitStack() as stack:
        stack.callback(lambda: print(server.log()[-8000:]))  # shown if the test fails
        monkeypatch.setenv("QEXPORT_API_KEY", server.key or "")
        arguments = ("--engine", name, "--url", server.url, "--samples=4", "--lr=1e-2")
        untrained = server.logprobs()
        rows = train("grpo.py", folder, tmp_path / "run", *arguments)
        assert max(column(rows, "mismatch_kl")) < 2e-3
        assert server.logprobs() != untrained

        policy.model.norm.weight.data /= 2  # how far two steps went depends on the engine's samples
        prompts = [[5, 77, 130], [9, 201], [18]]
        with qexport.connect(name, server.url) as engine:
            behind = qexport.find_mismatch(policy, export, engine, prompts, max_tokens=8)
            export.send(engine)
            level = qexport.find_mismatch(policy, export, engine, prompts, max_tokens=8)
            twice = qexport.sample(engine, [[5, 77], [5, 77]], max_tokens=12, samples=2, seed=0)
            with pytest.raises(qexport.TransferError, match=r"Sampling from .* refused"):
                qexport.sample(engine, [[5] * 300])
    assert behind.engine_versions == {server.url: 3}
    assert "holds version 3, and the export's last is 0" in str(behind)
    assert (level.version, level.engine_versions) == (4, {server.url: 4})
    assert level.kl < 2e-3 < 2e-2 < behind.kl
    assert level.suspects == []
    assert "mismatch/differing" not in level.as_dict()
    assert len(twice) == 4
    if name == "vllm":  # it is seeded, and a repeated prompt must not repeat its samples
        assert twice.completions[:2] != twice.completions[2:]
