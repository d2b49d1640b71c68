# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers

metadata:
  recipe_type: ptq
  description: >-
    INT8 weights per output channel, and INT8 activations per token. Choose it for GPUs without
    FP8, such as the A100. Needs no data.

quantize:
  algorithm: max
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        num_bits: 8
        axis: 0
    - quantizer_name: '*input_quantizer'
      cfg:
        num_bits: 8
        type: dynamic
        block_sizes: {-1: null}
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
