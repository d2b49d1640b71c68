"""Sampling from SGLang's `/generate`."""

from qexport.engines.distribution import Sampling
from qexport.engines.http import Server
from qexport.engines.sampling import Completion, Sampler, SamplingRequest
from qexport.errors import UnsupportedError


def sampler(server: Server, sampling: Sampling) -> Sampler:
    if sampling.repetition_penalty != 1:
        raise UnsupportedError(
            "SGLang's repetition_penalty passes over the prompt, unlike Transformers' and"
            " vLLM's. Leave it at 1."
        )
    if sampling.top_k == 1:  # it then leaves the temperature out of some batches' log-probs
        sampling = Sampling(top_k=1)

    def ask(prompt: list[int], request: SamplingRequest) -> list[Completion]:
        # No seed: that takes a kernel which not every build has, and the server dies without it.
        settings = request._replace(sampling=sampling).server_settings()
        settings |= {"max_new_tokens": request.max_tokens, "n": request.samples}
        body = {"input_ids": prompt, "sampling_params": settings, "return_logprob": True}
        reply = server.post("/generate", body)
        replies = reply if isinstance(reply, list) else [reply]
        rows = [each["meta_info"]["output_token_logprobs"] for each in replies]
        return [Completion([it[1] for it in row], [it[0] for it in row]) for row in rows]

    return Sampler(server.name, ask, Sampling(sampling.temperature))
