"""Holds a server's samples and log-probs against a Transformers model."""

import torch

import qexport

PROMPTS = [[5, 77, 130, 41, 8], [9, 18]]


@torch.no_grad()
def assert_samples_as_asked(engine, model, tolerance, **more):
    options = {"max_tokens": 4, "samples": 6, "seed": 0, "temperature": 2.0, **more}
    for cuts in ({}, {"top_k": 4, "top_p": 0.9, "min_p": 0.05}, {"top_k": 1}):
        rollouts = qexport.sample(engine, PROMPTS, **options, **cuts)
        logits = model(rollouts.inputs).logits
        gaps = (rollouts.score(logits) - rollouts.logprobs)[rollouts.mask]
        assert gaps.abs().mean() < tolerance, cuts
        logits = logits[:, -rollouts.width :]
        chosen = logits.gather(2, rollouts.tokens[:, -rollouts.width :, None])
        ranks = (logits > chosen).sum(-1)[rollouts.mask]
        # Rounding, or a penalty, may move a token up by a few places.
        assert ranks.max() < 10 if cuts else ranks.max() >= 10, cuts
    first = rollouts.completions[0][0]
    stopped = qexport.sample(engine, PROMPTS[:1], **options, top_k=1, stop_token_ids=[first])
    assert stopped.completions == [[first]] * 6
    assert stopped.finish_reasons == ("stop",) * 6
    short = qexport.sample(engine, PROMPTS[:1], **options | {"max_tokens": 1}, top_k=1)
    assert short.finish_reasons == ("length",) * 6
