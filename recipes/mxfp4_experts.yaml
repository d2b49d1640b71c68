# modelopt-schema: modelopt.recipe.config.ModelOptPTQRecipe
metadata:
  recipe_type: ptq
  description: >-
    MXFP4 weights in the routed experts only, as in GPT-OSS. Choose it for that family, whose
    engines pack no other layer. Needs no data.

quantize:
  algorithm: null
  quant_cfg:
    - {quantizer_name: '*', enable: false}
    - quantizer_name: '*.experts.*weight_quantizer'
      cfg:
        num_bits: e2m1
        block_sizes: {-1: 32, type: dynamic, scale_bits: e8m0}
    # The head, embeddings, routers, gates, convolutions and vision towers stay unquantized.
    - {quantizer_name: '*lm_head*', enable: false}
    - {quantizer_name: '*output_layer*', enable: false}
    - {quantizer_name: 'output.*', enable: false}
    - {quantizer_name: '*proj_out.*', enable: false}
    - {quantizer_name: '*mtp.*', enable: false}
    - {quantizer_name: '*embed*', enable: false}
    - {quantizer_name: '*router*', enable: false}
    - {quantizer_name: '*.gate.*', enable: false}
    - {quantizer_name: '*block_sparse_moe.gate*', enable: false}
    - {quantizer_name: '*mlp.shared_expert_gate.*', enable: false}
    - {quantizer_name: '*linear_attn.in_proj_[ab]*', enable: false}
    - {quantizer_name: '*conv[123]d*', enable: false}
    - {quantizer_name: '*vision*', enable: false}
    - {quantizer_name: '*visual*', enable: false}
    - {quantizer_name: '*projector*', enable: false}
    - {quantizer_name: '*', parent_class: nn.Embedding, enable: false}
    - {quantizer_name: '*', parent_class: nn.LayerNorm, enable: false}
    - {quantizer_name: '*', parent_class: nn.BatchNorm1d, enable: false}
    - {quantizer_name: '*', parent_class: nn.BatchNorm2d, enable: false}
    - {quantizer_name: '*', parent_class: nn.BatchNorm3d, enable: false}
    - {quantizer_name: '*', parent_class: nn.SyncBatchNorm, enable: false}
    - {quantizer_name: '*', parent_class: nn.LeakyReLU, enable: false}
    # So do the layers that vLLM keeps in 16 bits, and a policy's value head.
    - {quantizer_name: '*indexer.wk.*', enable: false}
    - {quantizer_name: '*.weights_proj.*', enable: false}
    - {quantizer_name: '*compressor*.kv_proj.*', enable: false}
    - {quantizer_name: '*compressor*.gate_proj.*', enable: false}
    - {quantizer_name: '*compressor.w[kg]*', enable: false}
    - {quantizer_name: '*_res_proj.*', enable: false}
    - {quantizer_name: '*_expert_proj.*', enable: false}
    - {quantizer_name: '*.input_mix_weight_*', enable: false}
    - {quantizer_name: '*.block_inject_weight.*', enable: false}
    - {quantizer_name: '*self_conditioning*', enable: false}
    - {quantizer_name: '*audio_tower*', enable: false}
    - {quantizer_name: '*merger*', enable: false}
    - {quantizer_name: '*qformer*', enable: false}
    - {quantizer_name: '*language_projection*', enable: false}
    - {quantizer_name: '*v_head.*', enable: false}
