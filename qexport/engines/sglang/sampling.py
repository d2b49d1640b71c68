"""Sampling from SGLang's `/generate`."""

from typing import Any

from qexport.engines import plain
from qexport.engines.distribution import Sampling
from qexport.engines.http import RefusedError, Server
from qexport.engines.sampling import Answer, Sampler, SamplingRequest
from qexport.errors import UnsupportedError


def sampler(server: Server, sampling: Sampling) -> Sampler:
    if sampling.repetition_penalty != 1:
        raise UnsupportedError(
            "SGLang's repetition_penalty passes over the prompt, unlike Transformers' and"
            " vLLM's. Leave it at 1."
        )
    if sampling.top_k == 1:  # it then leaves the temperature out of some batches' log-probs
        sampling = Sampling(top_k=1)

    def ask(prompt: list[int], request: SamplingRequest) -> list[Answer]:
        # No seed: that takes a kernel which not every build has, and the server dies without it.
        settings = request._replace(sampling=sampling).server_settings()
        settings |= {"max_new_tokens": request.max_tokens, "n": request.samples}
        body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": True}
        try:
            reply = server.post("/generate", body)
        except RefusedError as error:
            if error.status != 503:  # how it answers a request that it gave up by itself
                raise
            return [Answer([], [], "abort")] * request.samples
        replies = reply if isinstance(reply, list) else [reply]
        return [_answer(each["meta_info"]) for each in replies]

    return Sampler(server.name, ask, Sampling(sampling.temperature))


def _answer(info: dict[str, Any]) -> Answer:
    reason = info["finish_reason"]["type"]
    # A request that is aborted in the queue has no log-probs.
    drawn = (
        info.get("output_token_logprobs", [])
        if reason == "abort"
        else info["output_token_logprobs"]
    )
    # The scheduler notes these as it computes. The front end's `weight_version` may be a later one.
    labels = {span["version"] for span in info.get("weight_versions", ())}
    version = plain.sole_version(labels)
    return Answer([it[1] for it in drawn], [it[0] for it in drawn], reason, version)
