# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
imports:
  disable_all: configs/ptq/units/base_disable_all
  usual_exclusions: configs/ptq/units/default_disabled_quantizers
  fp8: configs/numerics/fp8

metadata:
  recipe_type: ptq
  description: >-
    The fp8 recipe with an FP8 K/V cache. Choose it when long rollouts fill the engine's cache.
    Needs calibration data.

quantize:
  algorithm: max
  quant_cfg:
    - $import: disable_all
    - quantizer_name: '*weight_quantizer'
      cfg:
        $import: fp8
    - quantizer_name: '*input_quantizer'
      cfg:
        $import: fp8
    - quantizer_name: '*[kv]_bmm_quantizer'
      cfg:
        $import: fp8
    # The head, embeddings, routers, convolutions and vision towers stay unquantized.
    - $import: usual_exclusions
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
