"""The policy's weights at each version, and which versions explain an answer."""

import collections
from typing import NamedTuple

import torch
import transformers

import qexport
from tests.support.models import tiny

RECIPE = "int4_w4a16"
TOLERANCE = 2e-3  # on each token's log-prob, in fp32. Two versions are about 1 apart.
TELLING = 4  # tokens; two versions may agree on fewer by chance


class Heard(NamedTuple):
    """An answer, as a client got it.

    Attributes:
        possible: The versions that the engine may have held between the request and the answer.
        named: The version that `sample` gave for it, if any.
    """

    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    possible: frozenset[int]
    named: int | None = None


def save_base(folder):
    tiny(dtype=torch.float32, initializer_range=0.08, eos_token_id=None).save_pretrained(folder)


class Policy:
    """Each version follows from its number, so a trainer's successor needs no checkpoint."""

    def __init__(self, folder):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = qexport.quantize(model, RECIPE)
        self._base = [(it, it.detach().clone()) for it in self.model.parameters()]

    @torch.no_grad()
    def become(self, version):
        generator = torch.Generator().manual_seed(version)
        for parameter, base in self._base:
            parameter.copy_(base * (1 + 0.3 * torch.randn(base.shape[-1], generator=generator)))
        qexport.recalibrate(self.model)

    @torch.no_grad()
    def logprobs(self, prompt, tokens):
        """By ModelOpt's forward pass."""
        ids, width = torch.tensor([prompt + tokens]), len(tokens)
        logits = self.model(input_ids=ids[:, :-1], logits_to_keep=width).logits[0]
        return logits.log_softmax(-1).gather(1, ids[0, -width:, None])[:, 0]


def judge(policy, answers):
    """What is wrong with the answers; the largest gap to a right version, and the least to another.

    Each is tried against the versions that were possible, and the one before those.
    """
    tried = collections.defaultdict(list)
    for index, answer in enumerate(answers):
        for version in answer.possible | {max(min(answer.possible) - 1, 0)}:
            tried[version].append(index)
    gaps = [{} for _ in answers]
    for version, indices in tried.items():
        policy.become(version)
        for index in indices:
            prompt, tokens, logprobs, *_ = answers[index]
            gap = policy.logprobs(prompt, tokens) - torch.tensor(logprobs)
            gaps[index][version] = gap.abs().max().item()

    faults, near, far = [], 0.0, float("inf")
    for answer, found in zip(answers, gaps, strict=True):
        explaining = {version for version, gap in found.items() if gap < TOLERANCE}
        telling = len(answer.tokens) >= TELLING
        allowed = answer.possible if answer.named is None else answer.possible & {answer.named}
        if not explaining & allowed or (telling and len(explaining) > 1):
            faults.append(
                f"{len(answer.tokens)} tokens, due from {set(allowed)}, are off by {found}"
            )
        elif telling:
            near = max(near, min(found.values()))
            far = min([far, *(gap for it, gap in found.items() if it not in explaining)])
    return faults, near, far
