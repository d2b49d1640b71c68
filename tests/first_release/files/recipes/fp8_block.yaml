# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers
  fp8: configs/numerics/fp8

metadata:
  recipe_type: ptq
  description: >-
    FP8 weights in 128x128 blocks, and FP8 activations in groups of 128, as in DeepSeek-V3.
    Choose it for large mixture-of-experts models. Needs no data.

quantize:
  algorithm: max
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        $import: fp8
        block_sizes: {-1: 128, -2: 128}
    - quantizer_name: '*input_quantizer'
      cfg:
        $import: fp8
        type: dynamic
        block_sizes: {-1: 128}
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
