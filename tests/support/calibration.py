"""The token ids that calibration data feeds to a model."""

import functools

import torch
import transformers
from torch import nn

from qexport.training.calibration import forward_loop
from tests.support.models import smollm_folder


class Recorder(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = nn.Parameter(torch.ones(1)), []

    def forward(self, ids):
        self.seen += ids.tolist()


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(smollm_folder())


def fed(data):
    model = Recorder()
    forward_loop(model, data, tokenizer())(model)
    return model.seen
