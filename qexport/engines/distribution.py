"""How sampling settings turn a model's logits into the distribution of the next token."""

from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from qexport.arguments import MustBe

_LOWEST_TEMPERATURE = 0.01  # vLLM raises any below it

Temperature = Annotated[
    float,
    Field(ge=_LOWEST_TEMPERATURE, allow_inf_nan=False),
    MustBe(f"a number from {_LOWEST_TEMPERATURE} up (for the likeliest token, use top_k=1)"),
]
TopK = Annotated[int, Field(ge=0), MustBe("a whole number, or 0 for all")]
TopP = Annotated[float, Field(gt=0, le=1), MustBe("above 0 and at most 1")]
MinP = Annotated[float, Field(ge=0, le=1), MustBe("from 0 to 1")]
Penalty = Annotated[float, Field(gt=0, allow_inf_nan=False), MustBe("a positive number")]


@dataclass(frozen=True, slots=True)
class Sampling:
    """Applied in vLLM's order: the penalty, the temperature, `min_p`, `top_k`, `top_p`."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def only_scales(self) -> bool:
        return self == Sampling(self.temperature)

    def apply(self, logits: Tensor, history: Tensor, keep: Tensor | None = None) -> Tensor:
        """fp32 [rows, vocabulary], with minus infinity for the tokens that are cut off.

        Args:
            history: int64 [rows, any]. The tokens so far, of prompt and completion.
            keep: int64 [rows, 1]. Tokens that were sampled, and so are not cut off here, where
                rounding may put them on the other side of the cut.
        """
        import transformers

        logits = logits.float()
        if self.repetition_penalty != 1:
            penalize = transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty))
            logits = penalize(history, logits)
        left = logits = logits / self.temperature
        if self.min_p:
            left = transformers.MinPLogitsWarper(float(self.min_p))(history, left)
        if self.top_k:
            left = transformers.TopKLogitsWarper(self.top_k)(history, left)
        if self.top_p < 1:
            left = transformers.TopPLogitsWarper(self.top_p)(history, left)
        return left if keep is None else torch.scatter(left, 1, keep, logits.gather(1, keep))
