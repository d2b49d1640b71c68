"""Families whose loaders in vLLM and SGLang take experts only as whole stacks, with the remedy.

The other families' loaders take the names that a packed export gives each expert.
"""

_FOLDED = 'Export with layout="folded"'
ONLY_STACKS: dict[str, tuple[str, ...]] = {
    "gpt_oss": ('Quantize with the recipe mxfp4_experts, and export with layout="mxfp4"',),
    "inkling": (_FOLDED,),
    "zaya": (_FOLDED,),
}
