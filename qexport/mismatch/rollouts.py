"""Sampled sequences, with the log-probs that their engine gave them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from qexport.engines.distribution import Sampling
from qexport.engines.sampling import Answer, Completion
from qexport.errors import InputError

_UNALTERED = Sampling()


@dataclass(frozen=True, slots=True)
class Rollouts:
    """One row per completion. Rows are padded on the right, so they need no attention mask.

    Attributes:
        tokens: int64 [rows, length]. The prompt, then the completion.
        mask: bool [rows, width]. Which of the last `width` tokens the engine sampled.
        logprobs: fp32 [rows, width]. The engine's, and 0 outside the mask.
        scoring: The sampling settings that the engine's log-probs reflect, as `score` will.
        finish_reasons: For each row, "stop" if it ends in a stop token, "length" if `max_tokens` or
            the engine's context cut it off, or "abort". Empty unless an engine gave the rows.
        versions: For each row, the version that answered. It is `None` from a server that no
            update has reached, or where the engine cannot tell. Empty as `finish_reasons` is.
    """

    tokens: Tensor
    mask: Tensor
    logprobs: Tensor
    scoring: Sampling = _UNALTERED
    finish_reasons: tuple[str, ...] = ()
    versions: tuple[int | None, ...] = ()

    @classmethod
    def of(
        cls,
        prompts: Sequence[list[int]],
        completions: Sequence[Completion | Answer],
        scoring: Sampling = _UNALTERED,
    ) -> Self:
        pairs = list(zip(prompts, completions, strict=True))
        first = min(map(len, prompts))
        length = max(len(prompt) + len(completion.tokens) for prompt, completion in pairs)
        tokens = torch.zeros(len(pairs), length, dtype=torch.int64, device="cpu")
        logprobs = tokens.new_zeros(len(pairs), length - first, dtype=torch.float32)
        mask = torch.zeros_like(logprobs, dtype=torch.bool)
        for row, (prompt, completion) in enumerate(pairs):
            start, end = len(prompt), len(prompt) + len(completion.tokens)
            tokens[row, :end] = tokens.new_tensor(prompt + completion.tokens)
            logprobs[row, start - first : end - first] = logprobs.new_tensor(completion.logprobs)
            mask[row, start - first : end - first] = True
        answers = [it for it in completions if isinstance(it, Answer)]
        reasons = tuple(it.finish_reason for it in answers)
        return cls(tokens, mask, logprobs, scoring, reasons, tuple(it.version for it in answers))

    @property
    def inputs(self) -> Tensor:
        """What the trainer runs on: every token but the last."""
        return self.tokens[:, :-1]

    @property
    def width(self) -> int:
        """For how many final positions of `inputs` the logits are needed."""
        return self.mask.shape[1]

    @property
    def completions(self) -> list[list[int]]:
        return [row.tokens for row in self.rows()]

    @property
    def truncated(self) -> Tensor:
        """bool [rows]. Which completions were cut off before a stop token."""
        if len(self.finish_reasons) != len(self):
            raise InputError("These rollouts have no finish reasons. Those of `sample` do.")
        return self.mask.new_tensor([reason != "stop" for reason in self.finish_reasons])

    def rows(self) -> list[Completion]:
        """Each row's sampled tokens and their log-probs, as lists."""
        tails, logprobs = self.tokens[:, -self.width :].cpu(), self.logprobs.cpu()
        return [
            Completion(tails[row, mask].tolist(), logprobs[row, mask].tolist())
            for row, mask in enumerate(self.mask.cpu())
        ]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        tokens, mask, logprobs = self.tokens[rows], self.mask[rows], self.logprobs[rows]
        chosen: Sequence[int] = ()
        if self.finish_reasons and isinstance(rows, slice):
            chosen = range(len(self))[rows]
        elif self.finish_reasons:
            # Indices that are on the host need no wait for the device.
            every = torch.arange(len(self), device=getattr(rows, "device", "cpu"))
            chosen = every[rows].flatten().tolist()
        reasons = tuple(self.finish_reasons[row] for row in chosen)
        versions = tuple(self.versions[row] for row in chosen if self.versions)
        return type(self)(tokens, mask, logprobs, self.scoring, reasons, versions)

    def to(self, device: torch.device | str) -> Self:
        tokens, mask, logprobs = (it.to(device) for it in (self.tokens, self.mask, self.logprobs))
        return replace(self, tokens=tokens, mask=mask, logprobs=logprobs)

    def score(self, logits: Tensor) -> Tensor:
        """The trainer's log-probs, shaped like `logprobs`, from its logits for `inputs`.

        Args:
            logits: [rows, positions, vocabulary], for at least the last `width` positions.
        """
        rows, length = self.tokens.shape
        if logits.ndim != 3 or len(logits) != rows or not self.width <= logits.shape[1] < length:
            raise InputError(
                f"The logits are {list(logits.shape)}, and must be [{rows}, {self.width} to"
                f" {length - 1}, vocabulary]. Run the model on `inputs`, not on `tokens`."
            )
        if self.scoring.only_scales:
            flat = logits[:, -self.width :].flatten(0, 1).float()
            if self.scoring.temperature != 1:
                flat = flat / self.scoring.temperature
            losses = F.cross_entropy(
                flat, self.tokens[:, -self.width :].flatten(), reduction="none"
            )
        else:
            losses = torch.stack([self._loss_at(it, logits) for it in range(-self.width, 0)], 1)
        return torch.where(self.mask, -losses.view_as(self.mask), 0.0)

    def kl(self, logprobs: Tensor) -> Tensor:
        """KL(engine || trainer) per sampled token, estimated as the mean of `r - 1 - log r`.

        `r` is the trainer's probability over the engine's. No term is negative.
        """
        gap = torch.where(self.mask, logprobs.detach() - self.logprobs, 0.0).double()
        return (gap.expm1() - gap).sum() / self.mask.sum()

    def _loss_at(self, position: int, logits: Tensor) -> Tensor:
        """A position at a time, since `top_p` sorts the whole vocabulary."""
        token = self.tokens[:, position]
        left = self.scoring.apply(logits[:, position], self.tokens[:, :position], token[:, None])
        return F.cross_entropy(left, token, reduction="none")
