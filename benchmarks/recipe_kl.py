"""The KL between engine and trainer that each recipe has when nothing is wrong.

python -m benchmarks.recipe_kl [--vllm] [--model MODEL] [RECIPE ...]

The engine samples from a folded export in bf16. The quantized model and the plain one, which stand
for QAT and for rollouts alone, then score the same tokens.
"""

import argparse
import contextlib
import copy
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qexport
from tests.support.engines import serve_vllm

RECIPES = (
    *("none", "fp8_channel", "fp8", "fp8_kv", "fp8_block", "fp8_block_ue8m0", "mxfp8", "int8_w8a8"),
    *("int4_w4a16", "int4_awq", "nvfp4_w4a16", "mxfp4", "nvfp4"),
)
REQUESTS = (
    "Why is the sky blue?",
    "Write a Python function that reverses a string.",
    "A train goes 180 km in 3 hours. How fast is it?",
    "Tell a story about a lighthouse.",
    "How do I cook rice?",
    "Who was Marie Curie?",
    "Write an email that asks for a day off.",
    "Compare cats and dogs as pets.",
)


@torch.no_grad()
def measure(
    plain, tokenizer, recipe: str, vllm: bool = False, samples: int = 4, max_tokens: int = 32
) -> tuple[float, float]:
    """The KL with QAT, and with rollouts alone."""
    system = {"role": "system", "content": "Be helpful."}
    chats = [[system, {"role": "user", "content": text}] for text in REQUESTS]
    texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    prompts = tokenizer(texts, add_special_tokens=False).input_ids
    trainer = copy.deepcopy(plain)
    if recipe != "none":
        qexport.quantize(trainer, recipe, calibration=prompts)
    with _engine(qexport.export_for_rollout(trainer), plain.device, vllm) as engine:
        batch = qexport.sample(engine, prompts, max_tokens=max_tokens, samples=samples, seed=0)
    batch = batch.to(plain.device)

    def kl(model) -> float:
        logits = model(batch.inputs, logits_to_keep=batch.width, use_cache=False).logits
        return batch.kl(batch.score(logits)).item()

    return kl(trainer), kl(plain)


@contextlib.contextmanager
def _engine(export: qexport.Export, device: torch.device, vllm: bool) -> Iterator[qexport.Sender]:
    with tempfile.TemporaryDirectory() as folder:
        saved = export.save(Path(folder, "export"))
        if not vllm:
            yield qexport.LocalEngine(saved, device=device)
            return
        with serve_vllm(saved, max_num_seqs=32) as it, qexport.connect("vllm", it.url) as engine:
            export.send(engine)
            yield engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", action="store_true", help="in place of a LocalEngine")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    plain = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    plain.to("cuda" if torch.cuda.is_available() else "cpu")
    print("| Recipe | QAT | Rollouts alone |\n|---|---|---|")
    for recipe in options.recipes:
        try:
            cells = [f"{it:.1e}" for it in measure(plain, tokenizer, recipe, options.vllm)]
        except (qexport.QExportError, RuntimeError) as error:
            cells = [f"not run: {str(error).strip().splitlines()[-1]}", ""]
        print(f"| `{recipe}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
