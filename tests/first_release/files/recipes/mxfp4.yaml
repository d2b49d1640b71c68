# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers
  mxfp4: configs/numerics/mxfp4

metadata:
  recipe_type: ptq
  description: >-
    MXFP4 weights, and unquantized activations. Choose it for the open microscaling format; it
    stores no range that could go stale. Needs no data.

quantize:
  algorithm: null
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        $import: mxfp4
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
