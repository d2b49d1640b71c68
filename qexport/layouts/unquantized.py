"""Linear layers that vLLM builds without quantization, whatever the checkpoint's config says.

`tests/layouts/test_tables.py` holds these tables to vLLM's model files.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from qexport.layouts.families import rows_for

# Each is a regular expression for whole parts of a module's name in a checkpoint.
UNQUANTIZED = (
    r"gate$",
    r"router",
    r"shared_expert_gate",
    r"indexer\.(wk|weights_proj|wkv_index|key_(value_|gate_)?projection)",
    r"sparse_indexer_w",
    r"compressor\.(linear_)?(wkv|wgate)",
    r"\w+_res_proj",
    r"hc_(head_)?fn",
    r"input_mix_weight_\w+|block_inject_weight",
)
DEQUANTIZED = ".indexer.wk"
"""vLLM also loads this one from FP8, as DeepSeek-V3.2 has it, and then multiplies in 16 bits."""

_PROJECTOR = ("multi_modal_projector",)
UNQUANTIZED_IN: dict[str, tuple[str, ...]] = {
    "aria": _PROJECTOR,
    "aya_vision": _PROJECTOR,
    "blip-2": ("qformer", "language_projection"),
    "cohere2_vision": _PROJECTOR,
    "deepseek_v4": ("vision", "aligner"),
    "diffusion_gemma": ("self_conditioning",),
    "dots3": (r"(vision|audio)_\w+",),
    "ernie4_5_vl": ("patch_embed",),
    "gemma3n": ("embedding_projection",),
    "granite4_vision": ("out_linear",),
    "granite_speech": ("input_linear", "to_(q|kv|out)", r"projector\.linear"),
    "hunyuan_vl": (r"perceive\.mlp",),
    "hy_v4_vl": ("merger",),
    "inkling": ("visual", "shared_experts"),
    "inkling2": (r"attn\.(wq_du|wk_dv|wv_dv|wr_du|wo_ud|gate_attn|attn_sink_proj)",),
    "internvl": _PROJECTOR,
    "kimi_vl": _PROJECTOR,
    "lfm2_vl": _PROJECTOR,
    "llava_next_video": _PROJECTOR,
    "llava_onevision": _PROJECTOR,
    "minicpm": ("merger", "vit_merger"),
    "mistral3": ("patch_merger",),
    "molmo2": ("patch_embedding",),
    "muse_": (r"(vision|audio)_\w+", "(pre|post)_expert_proj"),
    "paddleocr_vl": ("mlp_AR",),
    "paligemma": _PROJECTOR,
    "qwen2_audio": _PROJECTOR,
    "qwen3_omni": ("audio_tower",),
    "voxtral": _PROJECTOR,
}


def unquantized_in_vllm(modules: Iterable[str], config: Mapping[str, Any]) -> list[str]:
    patterns = "|".join([*UNQUANTIZED, *rows_for(UNQUANTIZED_IN, config)])
    return list(filter(re.compile(rf"(?:^|\.)(?:{patterns})(?:\.|$)").search, modules))
