# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers

metadata:
  recipe_type: ptq
  description: >-
    The int4_w4a16 recipe with AWQ scales, which are folded into the layers before. Choose it to
    start INT4 training closer to the original model. Needs calibration data.

quantize:
  algorithm: {method: awq_lite, alpha_step: 0.1}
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
