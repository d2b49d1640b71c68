# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers
  nvfp4: configs/numerics/nvfp4

metadata:
  recipe_type: ptq
  description: >-
    NVFP4 weights, and unquantized activations. Choose it for 4-bit weights with finer scales
    than INT4 or MXFP4 have. Needs no data.

quantize:
  algorithm: max
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        $import: nvfp4
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
