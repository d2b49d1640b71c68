"""The prompts of a run, the order that they come in, and the reward."""

import hashlib
import json
import random
from argparse import Namespace
from pathlib import Path
from typing import NamedTuple

from jinja2 import TemplateError
from transformers import AutoConfig, AutoTokenizer

from qexport import InputError
from rl import data, sentences
from rl.ranks import is_first_rank
from rl.rewards import Reward

MOST_HELD_OUT, CALIBRATION_PROMPTS = 128, 32


class Problem(NamedTuple):
    place: str
    row: dict
    prompt: data.Prompt
    tokens: list[int]


class Task:
    """The built-in task, or that of `--data` and `--reward`. It is the same on every rank."""

    def __init__(self, options: Namespace) -> None:
        self._options = options
        self.tokenizer = AutoTokenizer.from_pretrained(options.model)
        self._reward = Reward.load(options.reward) if options.reward else Reward(sentences.reward)
        train, held_out = (
            [("The built-in task", row) for row in rows] for rows in sentences.rows()
        )
        train = self._problems(options.data, train)
        if options.data and not options.held_out:
            count = min(MOST_HELD_OUT, max(1, len(train) // 10))
            self.held_out = random.Random(0).sample(train, count)
        else:
            self.held_out = self._problems(options.held_out, held_out)
        unseen = {tuple(problem.tokens) for problem in self.held_out}
        self.train = [problem for problem in train if tuple(problem.tokens) not in unseen]
        if options.prompts > len(self.train):
            raise InputError(
                f"--prompts must be at most the {len(self.train)} prompts that are not held out."
            )

    @property
    def calibration(self) -> list[list[int]]:
        return [problem.tokens for problem in self._shuffled("calibration")[:CALIBRATION_PROMPTS]]

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its completion can have."""
        prompts = max(len(problem.tokens) for problem in (*self.train, *self.held_out))
        return prompts + self._options.max_tokens

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for problem in (*self.train, *self.held_out):
            digest.update(json.dumps(problem.tokens).encode())
        return digest.hexdigest()

    def problems(self, step: int) -> list[Problem]:
        """Each epoch has an order of its own. It follows from the step, so no state is saved."""
        count = self._options.prompts
        epoch, batch = divmod(step, len(self.train) // count)
        return self._shuffled(f"{self._options.seed}/{epoch}")[batch * count :][:count]

    def text(self, completion: list[int]) -> str:
        """Without the token that ends the turn, such as `<|im_end|>`."""
        return self.tokenizer.decode(completion, skip_special_tokens=True)

    def reward(self, problem: Problem, completion: list[int], finished: bool) -> float:
        return self._reward(problem.place, problem.row, self.text(completion), finished)

    def _shuffled(self, seed: str) -> list[Problem]:
        return random.Random(seed).sample(self.train, len(self.train))

    def _problems(self, path: Path | None, built_in: list[tuple[str, dict]]) -> list[Problem]:
        options, found = self._options, []
        config = AutoConfig.from_pretrained(options.model).get_text_config()
        room = (getattr(config, "max_position_embeddings", None) or 1 << 62) - options.max_tokens
        limit = min(options.max_prompt_tokens, room)
        rows = data.read(path) if path else built_in
        for place, row in rows:
            prompt = data.prompt(place, row, options.prompt_column if path else "prompt")
            self._reward.check(place, row)
            problem = self._tokenized(place, row, prompt)
            found += [problem] * (len(problem.tokens) <= limit)
        if len(found) < len(rows):
            message = (
                f"{path or 'The built-in task'}: {len(rows) - len(found)} of {len(rows)} prompts"
                " are longer than --max-prompt-tokens, or leave no room for --max-tokens in the"
                " model's context"
            )
            if not found:
                raise InputError(f"{message}.")
            if is_first_rank():
                print(f"{message}, and are left out.", flush=True)
        return found

    def _tokenized(self, place: str, row: dict, prompt: data.Prompt) -> Problem:
        if self._options.no_chat_template or not self.tokenizer.chat_template:
            text = prompt if isinstance(prompt, str) else "\n".join(it["content"] for it in prompt)
            return Problem(place, row, text, self.tokenizer(text).input_ids)
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        try:
            text = self.tokenizer.apply_chat_template(
                chat, tokenize=False, add_generation_prompt=True, **self._options.template_options
            )
        except TemplateError as error:
            raise InputError(f"{place}: the chat template refuses the prompt: {error}") from error
        return Problem(place, row, chat, self.tokenizer(text, add_special_tokens=False).input_ids)
