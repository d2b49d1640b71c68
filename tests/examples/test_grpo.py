"""Every GRPO example for two steps, on a tiny model with SmolLM2's tokenizer."""

import contextlib
import json
import runpy
import socket
import sys
from pathlib import Path

import pytest
import torch
import transformers
import trl.trainer.grpo_trainer  # noqa: F401  imported once, before the ranks fork
from safetensors.torch import load_file

import qexport
from tests.support import engines, megatron_cpu
from tests.support.models import smollm_folder, tiny
from tests.support.ranks import run_ranks
from tests.support.sweeps import slow

megatron_cpu.load_modelopt_plugin()

EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS = ["step", "reward", "mismatch_kl", "logprob_gap", "sync_seconds", "bytes_sent"]
MODEL = {"vocab_size": 49152, "hidden_size": 64, "tie_word_embeddings": True}


@pytest.fixture(scope="module", autouse=True)
def importable():
    """As for a script in that folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(EXAMPLES)
        patch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
        import rl.journal  # noqa: F401

        yield


def digit_model(folder, family):
    """It answers with digits, so that some rollouts earn a reward and there is a gradient."""
    from rl import task

    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder())
    model = tiny(family, torch.float32, **MODEL)
    ids = torch.tensor(tokenizer(task.CALIBRATION[:8]).input_ids)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(12):
        logits = model(ids[:, :-1], logits_to_keep=2).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -2:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory, importable):
    return digit_model(tmp_path_factory.mktemp("model"), "qwen3")


def run(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")


def train(script, model, out, *arguments, ranks=0, steps=2):
    """Returns the metrics. With `ranks`, in that many processes of one group."""
    line = (script, "--model", model, "--out", out, "--steps", steps, "--lr", 1e-3, *arguments)
    if ranks:
        run_ranks(ranks, lambda: run(*line), timeout=400)
    else:
        run(*line)
    rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [list(row) for row in rows] == [KEYS] * steps
    assert [row["step"] for row in rows] == [*range(steps)]
    assert (out / "metrics.png").read_bytes().startswith(b"\x89PNG")
    assert 0 < json.loads((out / "summary.json").read_text())["held_out_after"] < 1
    return rows


def column(rows, key):
    return [row[key] for row in rows]


def movement(model, out):
    """How training changed the tensors that are not quantized."""
    start, final = load_file(model / "model.safetensors"), {}
    for file in (out / "final").glob("model*.safetensors"):
        final |= load_file(file)
    names = sorted(start.keys() & final.keys())
    return torch.cat([(final[it].float() - start[it].bfloat16()).flatten() for it in names])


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
        ("grpo_fsdp.py", ()),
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


def test_the_comparison(model, alone, tmp_path, capsys):
    full = train("grpo.py", model, tmp_path / "full", "--full-precision-trainer")
    plain = train("grpo.py", model, tmp_path / "plain", "--recipe=none")
    assert max(column(plain, "mismatch_kl")) < 1e-9 < 1e-5 < min(column(full, "mismatch_kl"))
    capsys.readouterr()
    run("compare.py", alone[0], tmp_path / "full", tmp_path / "plain", "--plot", tmp_path / "a.png")
    assert [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()[2:]] == [
        "| nvfp4_w4a16",
        "| nvfp4_w4a16, full-precision trainer",
        "| no quantization",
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
        ("grpo_fsdp.py", [], "torchrun"),
    ],
)
def test_mistakes_end_in_one_line(model, tmp_path, capsys, script, arguments, message):
    with pytest.raises(SystemExit) as ended:
        run(script, "--model", model, "--out", tmp_path, *arguments)
    assert message in f"{ended.value.code} {capsys.readouterr().err.splitlines()[-1:]}"
    assert not (tmp_path / "metrics.jsonl").exists()


def test_without_a_server_it_says_how_to_start_one(model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("rl.rollouts.SERVER_WAIT_SECONDS", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(SystemExit, match="Cannot connect"):
            run("grpo.py", "--model", model, "--out", tmp_path, "--engine=vllm", "--url", url)
    assert f"vllm serve {tmp_path / 'start'} --host 127.0.0.1" in capsys.readouterr().out
    assert (tmp_path / "start/config.json").is_file()


def test_no_held_out_pair_is_trained_on():
    from rl import task

    def pairs(problems):
        return {frozenset(problem.prompt[4:-2].split(",")) for problem in problems}

    assert len(pairs(task.HELD_OUT)) == 32
    assert not pairs(task.HELD_OUT) & pairs(task.TRAIN)
    assert [task.reward(text, "82") for text in ("82", "87", " 82", "")] == [1, 0.5, 0, 0]


@pytest.mark.engine
@pytest.mark.parametrize("split", ["--pp=1", *slow("--pp=2", "--pp=1 --tp=2")])
def test_vllm_follows_megatron(model, tmp_path, monkeypatch, split):
    """At `--pp=1` each rank steps half of the weights, and Megatron defers gathering the rest."""
    from rl import rollouts

    if reason := engines.why_missing("vllm"):
        pytest.skip(reason)
    collect = rollouts.collect

    def collect_and_keep(engine, tokenizer, options, step):
        batch, rewards = collect(engine, tokenizer, options, step)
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
