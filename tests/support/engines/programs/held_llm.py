"""Usage: held_llm FOLDER ARGUMENTS

Holds a `vllm.LLM`, and takes calls to its methods from a socket in FOLDER.
"""

import json
import sys
import traceback
from multiprocessing.connection import Listener
from pathlib import Path

import vllm
from vllm.lora.request import LoRARequest


class LLM(vllm.LLM):
    def logprobs(self, prompt, adapter=None):
        sampling = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        options = {"use_tqdm": False, "lora_request": adapter and LoRARequest(adapter, 1, "/none")}
        output = self.generate({"prompt_token_ids": prompt}, sampling, **options)[0]
        rows = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
        return [row[token].logprob for row, token in rows]

    def begin_a_request(self, prompt):
        sampling = vllm.SamplingParams(max_tokens=4, ignore_eos=True, detokenize=False)
        self.enqueue({"prompt_token_ids": prompt}, sampling, use_tqdm=False)
        self.llm_engine.step()

    def end_requests(self):
        self.wait_for_completion(use_tqdm=False)

    def cache_an_image(self):
        """The test models have no encoder, so this leaves what one would have left."""
        self._encoder_cache()["image"] = set()

    def cached_images(self):
        return list(self._encoder_cache())

    def _encoder_cache(self):
        """The scheduler's record of the embeddings, for an engine in this process."""
        return self.llm_engine.engine_core.engine_core.scheduler.encoder_cache_manager.cached


def main(folder, arguments):
    llm = LLM(**json.loads(arguments))
    with Listener(str(folder / "socket")) as listener:
        (folder / "ready").touch()
        connection = listener.accept()
    while True:
        name, args, kwargs = connection.recv()
        try:
            connection.send((False, getattr(llm, name)(*args, **kwargs)))
        except Exception:
            connection.send((True, traceback.format_exc()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
