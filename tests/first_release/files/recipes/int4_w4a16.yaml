# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers

metadata:
  recipe_type: ptq
  description: >-
    INT4 weights in groups of 32, and unquantized activations. Choose it when memory or decoding
    bandwidth limits rollouts, on GPUs before Blackwell. Needs no data.

quantize:
  algorithm: max
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        num_bits: 4
        block_sizes: {-1: 32, type: static}
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
