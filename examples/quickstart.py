"""Train a fake-quantized model, and keep an engine's packed weights in step with it.

python examples/quickstart.py [--recipe fp8_channel] [--steps 5]
"""

import argparse
import tempfile

import torch
from rich.console import Console
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoTokenizer

import qexport

QUESTION = "What does qexport do?"
ANSWER = "qexport sends the trainer's quantized weights to the inference engine after every step."
PROSE = (
    "The river left the mountains as a narrow stream, and grew wider with every valley that it"
    " passed. Farmers along its banks had learned to read the colour of the water, and could tell"
    " days ahead when a flood was coming."
)


@torch.no_grad()
def kl(trainer, other, tokens):
    """The mean divergence of the two models' next-token distributions, in nats."""
    p, q = (model(tokens).logits.double().log_softmax(-1) for model in (trainer, other))
    return max(0.0, (p.exp() * (p - q)).sum(-1).mean().item())


def reply(model, tokenizer, prompt):
    tokens = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--recipe", default="nvfp4_w4a16")
    parser.add_argument("--layout", default="compressed-tensors")
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    console = Console(markup=False, emoji=False)  # a path may look like markup
    device = "cuda" if torch.cuda.is_available() else "cpu"

    console.log(f"Loading {args.model}")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    # For comparison: an engine that gets the trainer's weights without their quantization.
    unquantized = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)
    unquantized.load_state_dict(model.state_dict(), assign=True)

    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt = prompt.to(device)
    answer = tokenizer(ANSWER + tokenizer.eos_token, return_tensors="pt").input_ids.to(device)
    lesson = torch.cat([prompt["input_ids"], answer], dim=1)
    labels = torch.cat([torch.full_like(prompt["input_ids"], -100), answer], dim=1)
    prose = tokenizer(PROSE, return_tensors="pt").input_ids.to(device)

    console.log(f"Quantizing with {args.recipe}")
    qexport.quantize(model, args.recipe, calibration=[PROSE], tokenizer=tokenizer)
    export = qexport.export_for_rollout(model, layout=args.layout)
    console.log("Starting an engine from a saved export")
    with tempfile.TemporaryDirectory() as folder:
        engine = qexport.LocalEngine(export.save(folder), device=device)
    console.print(export.plan.summary(), highlight=False)
    before = reply(engine.model, tokenizer, prompt)

    table = Table(
        "Step", "Loss", "MB sent", "Encode, s", "Update, s", "KL, qexport", "KL, unquantized"
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for step in range(1, args.steps + 1):
        console.log(f"Step {step} of {args.steps}")
        loss = model(lesson, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        report = export.send(engine)
        table.add_row(
            str(report.version),
            f"{loss.item():.2f}",
            f"{report.bytes_sent / 1e6:.0f}",
            f"{report.stages['encode']:.3f}",
            f"{report.seconds:.2f}",
            f"{kl(model, engine.model, prose):.1e}",
            f"{kl(model, unquantized, prose):.1e}",
        )

    console.print(table)
    console.print(f"Asked {QUESTION!r}, the engine said", highlight=False)
    console.print(f"  before: {before!r}")
    console.print(f"  after:  {reply(engine.model, tokenizer, prompt)!r}")


if __name__ == "__main__":
    main()
