"""Runs the GRPO examples on a tiny model with SmolLM2's tokenizer and a task of a user's own."""

import json
import random
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.support.models import smollm_folder, tiny
from tests.support.ranks import run_ranks

EXAMPLES = Path(__file__).parents[2] / "examples"
KEYS = [
    *("step", "reward", "mismatch_kl", "logprob_gap", "sync_seconds", "bytes_sent"),
    *("completion_tokens", "seconds"),
]
MODEL = {"vocab_size": 49152, "hidden_size": 64, "tie_word_embeddings": True, "eos_token_id": 2}
TEMPLATE = (
    "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    "{{ '<|im_start|>' if add_generation_prompt }}"
)
REWARD = """
def closeness(completion, answer):
    return 1 / (1 + abs(int(completion) - answer) / 20) if completion.isdecimal() else 0
"""


def digit_model(folder, family):
    """It answers with one or two digits and ends its turn, so rewards and lengths differ."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder())
    tokenizer.chat_template = TEMPLATE
    model, chance = tiny(family, torch.float32, **MODEL), random.Random(0)
    pairs = [(chance.randrange(10, 100), chance.randrange(10, 100)) for _ in range(40)]
    rows = [{"prompt": f"max({a},{b})", "answer": max(a, b)} for a, b in pairs]
    texts = [f"{it['prompt']}<|im_end|><|im_start|>{it['answer']}<|im_end|>" for it in rows[:8]]
    ids = torch.tensor(tokenizer(texts).input_ids)
    ids[::2, -2] = tokenizer.eos_token_id
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(14):
        logits = model(ids[:, :-1], logits_to_keep=3).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -3:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "reward.py").write_text(REWARD)
    return folder


def command(script, model, out, steps=2):
    task = ("--data", model / "rows.jsonl", "--reward", f"{model}/reward.py:closeness")
    sizes = ("--max-tokens=3", "--prompts=4", "--samples=6", "--steps", steps)
    return (script, "--model", model, "--out", out, "--lr=1e-3", *task, *sizes)


def run(script, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")


def train(script, model, out, *arguments, ranks=0, steps=2):
    """Returns the metrics. With `ranks`, in that many processes of one group."""
    line = (*command(script, model, out, steps), *arguments)
    if ranks:
        run_ranks(ranks, lambda: run(*line), timeout=400)
    else:
        run(*line)
    rows = lines(out / "metrics.jsonl")
    assert [list(row) for row in rows] == [KEYS] * steps
    assert [row["step"] for row in rows] == [*range(steps)]
    assert (out / "metrics.png").read_bytes().startswith(b"\x89PNG")
    assert 0 <= json.loads((out / "summary.json").read_text())["held_out_after"] <= 1
    return rows


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def column(rows, key):
    return [row[key] for row in rows]


def movement(model, out):
    """How training changed the tensors that are not quantized."""
    start, final = load_file(model / "model.safetensors"), {}
    for file in (out / "final").glob("model*.safetensors"):
        final |= load_file(file)
    names = sorted(start.keys() & final.keys())
    return torch.cat([(final[it].float() - start[it].bfloat16()).flatten() for it in names])
