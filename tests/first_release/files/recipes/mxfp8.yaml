# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers
  mxfp8: configs/numerics/mxfp8

metadata:
  recipe_type: ptq
  description: >-
    MXFP8 weights and activations. Choose it for 8-bit matrix products on Blackwell GPUs; it
    stores no range that could go stale. Needs no data.

quantize:
  algorithm: null
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        $import: mxfp8
    - quantizer_name: '*input_quantizer'
      cfg:
        $import: mxfp8
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
