"""Usage: vllm_configs FOLDER MODEL...

The `hf_config` that vLLM makes of each folder, or `None` where this release cannot read it.
"""

import json
import sys
from unittest import mock

from results import hand_back
from vllm.config import ModelConfig
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import get_config


def hf_config(folder):
    # The first needs the model's class, which may need a GPU or torchvision.
    for read in (
        lambda: ModelConfig(folder, skip_tokenizer_init=True, dtype="bfloat16").hf_config,
        lambda: get_config(folder, trust_remote_code=False),
    ):
        try:
            return json.loads(json.dumps(read().to_dict(), default=str))
        except Exception as error:
            print(folder, repr(error))
    return None


with mock.patch.object(registry, "_run_in_subprocess", lambda inspect: inspect()):
    hand_back({folder: hf_config(folder) for folder in sys.argv[2:]})
