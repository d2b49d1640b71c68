"""The KL that is left when the weights are exact, and where it comes from.

python -m benchmarks.kl_floor [--vllm] [--smollm]

The trainer is compared with itself under another attention kernel, which changes only the last bits
of some activations, and with `--vllm` with a real engine. The model is that of the verl tests.
"""

import argparse
import tempfile

import torch

import qexport
from tests.support.engines import held_vllm
from tests.support.models import smollm, tiny

SIZES = {
    "vocab_size": 96,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_key_value_heads": 4,
    "initializer_range": 0.08,
}
WEIGHTS_ONLY = "fp8_channel, weights only"
CASES = (
    (None, torch.bfloat16, "folded"),
    (WEIGHTS_ONLY, torch.bfloat16, "folded"),
    ("int8_w8a8", torch.bfloat16, "compressed-tensors"),
    ("fp8_channel", torch.bfloat16, "compressed-tensors"),
    ("fp8_channel", torch.float32, "folded"),
)


def trainer(case, dtype, real):
    model = smollm(dtype) if real else tiny(dtype=torch.bfloat16, **SIZES).to(dtype)
    if case is not None:
        qexport.quantize(model, case.partition(",")[0])
    for name, module in model.named_modules():
        if case == WEIGHTS_ONLY and name.endswith("input_quantizer"):
            module.disable()
    return model


@torch.no_grad()
def run(model, ids, attention):
    """The log-probs of the tokens, and the input of the last linear layer as it is multiplied."""
    model.set_attn_implementation(attention)
    layer, seen = model.model.layers[-1].mlp.down_proj, []
    hook = layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    logprobs = model(input_ids=ids).logits[:, :-1].float().log_softmax(-1)
    hook.remove()
    inputs = getattr(layer, "input_quantizer", torch.nn.Identity())(seen[0])
    return logprobs.gather(2, ids[:, 1:, None])[..., 0], inputs.float()


def k3(ours, theirs):
    """verl's estimate, for tokens that were sampled from `ours`."""
    ratio = (theirs - ours).double()
    return (ratio.exp() - 1 - ratio).mean().item()


def from_vllm(model, ids, layout):
    with tempfile.TemporaryDirectory() as folder:
        saved = qexport.export_for_rollout(model, layout=layout).save(f"{folder}/export")
        with held_vllm(saved) as engine:
            return torch.tensor([engine.logprobs(row) for row in ids.tolist()])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="store_true")
    parser.add_argument("--smollm", action="store_true", help="Use SmolLM2's real weights.")
    options = parser.parse_args()
    print(f"{'':38}{'itself':>9}{'inputs apart':>14}{'vLLM':>9}")
    for case, dtype, layout in CASES:
        model = trainer(case, dtype, options.smollm)
        torch.manual_seed(0)
        start = torch.randint(3, SIZES["vocab_size"], (32, 1))
        sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": 32, "max_new_tokens": 32}
        ids = model.generate(start, attention_mask=torch.ones_like(start), **sampling)
        (other, moved), (ours, inputs) = (run(model, ids, it) for it in ("eager", "sdpa"))
        apart = ((moved - inputs).norm() / inputs.norm()).item()
        line = f"{case or 'unquantized':27}{str(dtype).removeprefix('torch.'):11}"
        line += f"{k3(ours, other):9.1e}{apart:14.1e}"
        if options.vllm:
            line += f"{k3(ours, from_vllm(model, ids, layout)):9.1e} ({layout})"
        print(line, flush=True)


if __name__ == "__main__":
    main()
