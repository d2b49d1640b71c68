"""Quantized checkpoints as makers write them, with no code of qexport's.

Each is written by compressed-tensors, by ModelOpt, or by the maker's published rule.
"""

import atexit
import copy
import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from tests.support.models import tiny, tokens

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
SKIPPED = "model.layers.1.self_attn.o_proj"
"""A layer that these makers leave unquantized, and no recipe does."""
_STACK = re.compile(r"experts\.(gate_up|down)_proj$")
_LINEAR = re.compile(r".*layers\.\d+\..*((?<!weights_)proj|proj_with_mqa|\.w([123k]|q_b))\.weight")


def block_fp8(weight, scale_dtype=torch.float32, powers=False):
    """DeepSeek-V3's rule, and V3.1's with `powers`."""
    rows, cols = weight.shape
    padded = F.pad(weight.float(), (0, -cols % 128, 0, -rows % 128))
    blocks = padded.view(-1, 128, padded.shape[1] // 128, 128)
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-4) / 448
    scale = (scale.log2().ceil().exp2() if powers else scale).to(scale_dtype)
    codes = (blocks / scale.float()).clamp(-448, 448).view(padded.shape)[:rows, :cols]
    return {"weight": codes.to(torch.float8_e4m3fn), "weight_scale_inv": scale[:, 0, :, 0]}


def _fp8(state, **rule):
    config = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    config |= {"weight_block_size": [128, 128], "modules_to_not_convert": _plain(state)}
    config |= {"scale_fmt": "ue8m0"} if rule.get("powers") else {}
    return _each_layer(state, lambda _, weight: block_fp8(weight, **rule)), config


def _fp8_static(state):
    """AutoFP8's: every layer has its own scale, also q, k and v."""

    def pack(name, weight):
        scale = weight.float().abs().max() / 448
        codes = (weight.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale": scale, "input_scale": _input_amax(name) / 448}

    config = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": _plain(state)}
    return _each_layer(state, pack), config


def _fp8_mistral(state):
    """Ministral 3's: other names, in bf16."""

    def pack(name, weight):
        scale, inputs = weight.abs().max() / 448, (_input_amax(name) / 448).bfloat16()
        codes = (weight.float() / scale.float()).clamp(-448, 448).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scale, "activation_scale": inputs}

    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    return _each_layer(state, pack), config | {"modules_to_not_convert": _plain(state)}


def _compressed(state, preset, storage, shared=True, **changes):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"]).model_copy(deep=True)
    scheme.format, arguments = storage, scheme.weights
    for key, value in changes.items():
        setattr(arguments, key, value)

    def pack(name, weight):
        found = {"weight": weight}
        if arguments.strategy == "tensor_group":
            peers = [state[it] for it in state if _fused(it) == _fused(name)]
            amax = torch.cat(peers if shared else [weight]).abs().max().float().view(1)
            found["weight_global_scale"] = generate_gparam(-amax, amax)
        whole = arguments.strategy == "tensor"
        groups = weight.view(len(weight), -1, arguments.group_size or weight.shape[1])
        low, high = weight.view(1, -1).aminmax(dim=1) if whole else groups.aminmax(dim=2)
        scale, zero = calculate_qparams(low, high, arguments, found.get("weight_global_scale"))
        found |= {"weight_scale": scale, "weight_zero_point": zero}
        found = BaseCompressor.get_value_from_registry(storage).compress(found, scheme)
        inputs, amax = scheme.input_activations, _input_amax(name).view(1)
        if inputs is not None and inputs.dynamic == "local":
            found["input_global_scale"] = generate_gparam(-amax, amax)
        elif inputs is not None and not inputs.dynamic:
            found["input_scale"] = (amax / 448).bfloat16()
        return found

    config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=storage,
        ignore=_plain(state),
        quantization_status="compressed",
    )
    return _each_layer(state, pack), config.model_dump(mode="json")


def _modelopt_nvfp4(state):
    """ModelOpt's packing, with searched block scales, which no amax of the result gives back."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def pack(name, weight):
        peers = [state[it] for it in state if _fused(it) == _fused(name)]
        whole = torch.cat(peers).abs().max().float() / (6 * 448)
        scales, _ = NVFP4QTensor.get_weights_scaling_factor(weight, 16, whole)
        wider = torch.arange(scales.numel()).view(scales.shape) % 3 == 0  # "four over six"
        scales = torch.where(wider, scales.float() * 1.5, scales.float()).clamp(max=448)
        scales = scales.to(torch.float8_e4m3fn)
        packed, _, _ = NVFP4QTensor.quantize(weight, 16, scales, whole)
        found = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
        return found | {"input_scale": _input_amax(name) / (6 * 448)}

    tensors = _each_layer(state, pack)
    for name in state:
        if found := re.fullmatch(r"(.*\.([kv])_proj)\.weight", name):
            tensors[f"{found[1]}.{found[2]}_scale"] = _input_amax(found[2]) / 448
    stated = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}
    stated["exclude_modules"] = _plain(state)
    return tensors, {"producer": {"name": "modelopt", "version": "0.27"}, "quantization": stated}


def _gpt_oss(state):
    """Half of the blocks by the MX specification's rule, and half with one more exponent."""
    tensors = dict(state)
    for name in [it for it in state if _STACK.search(it)]:
        blocks = tensors.pop(name).float().mT.unflatten(-1, (-1, 32))
        exponent = blocks.abs().amax(-1).log2().floor() - 2
        exponent[..., ::2] += 1
        scaled = blocks / exponent.exp2()[..., None]
        codes = ((scaled.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (scaled < 0)).byte()
        tensors[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = (exponent + 127).byte()
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return tensors, {"quant_method": "mxfp4", "modules_to_not_convert": [*skipped, "lm_head"]}


_ct = functools.partial(functools.partial, _compressed)
MAKERS = {
    "fp8_block": _fp8,
    "fp8_block_bf16": functools.partial(_fp8, scale_dtype=torch.bfloat16),
    "fp8_block_ue8m0": functools.partial(_fp8, powers=True),
    "fp8_block_e8m0": functools.partial(_fp8, powers=True, scale_dtype=torch.float8_e8m0fnu),
    "fp8_static": _fp8_static,
    "fp8_mistral": _fp8_mistral,
    "int4_32": _ct(preset="W4A16", storage="pack-quantized", group_size=32),
    "int4_128": _ct(preset="W4A16", storage="pack-quantized"),
    "int8": _ct(preset="W8A8", storage="int-quantized"),
    "ct_fp8": _ct(preset="FP8", storage="float-quantized"),
    "ct_fp8_channel": _ct(preset="FP8_DYNAMIC", storage="float-quantized"),
    "ct_nvfp4": _ct(preset="NVFP4", storage="nvfp4-pack-quantized"),
    "ct_nvfp4_apart": _ct(preset="NVFP4A16", storage="nvfp4-pack-quantized", shared=False),
    "ct_mxfp4": _ct(preset="MXFP4A16", storage="mxfp4-pack-quantized"),
    "modelopt_nvfp4": _modelopt_nvfp4,
    "gpt_oss": _gpt_oss,
}


def _by_expert(state, kind):
    """Releases name each expert's matrices, also where the 16-bit checkpoint has stacks."""
    for name in [it for it in state if _STACK.search(it) and kind != "gpt_oss"]:
        stack, (module, _, leaf) = state.pop(name), name.rpartition(".")
        parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
        for index, expert in enumerate(stack.mT if "feed_forward" in name else stack):  # Llama 4
            for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True):
                state[f"{module}.{index}.{part}.weight"] = matrix.contiguous()
    return state


def _is_packed(name):
    return _LINEAR.fullmatch(name) and "vision" not in name and not name.startswith(SKIPPED)


def _plain(state):
    matrices = (it for it in state if state[it].ndim == 2 and "embed" not in it)
    return [name.removesuffix(".weight") for name in matrices if not _is_packed(name)]


def _fused(name):
    return re.sub(r"(gate|up)_proj|w[13]", "gate_up", re.sub(r"[qkv]_proj", "qkv", name))


def _input_amax(name):
    """Equal for layers that get one input. Each expert has its own."""
    return torch.tensor(4 + sum(_fused(name).encode()) % 23 / 7.31)


def _each_layer(state, pack):
    tensors = {name: it for name, it in state.items() if not _is_packed(name)}
    for name in filter(_is_packed, state):
        module = name.removesuffix(".weight")
        tensors |= {f"{module}.{key}": it for key, it in pack(name, state[name]).items()}
    return tensors


@functools.cache
def _root():
    folder = Path(tempfile.mkdtemp(prefix="qexport-makers-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def original(family="llama"):
    """The folder of the bf16 model. All these folders are kept for the process, and read only."""
    if (_root() / family).exists():
        return _root() / family
    changes = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 64}
    model = tiny(family, **changes if family == "gpt_oss" else {})
    if family == "llama":  # as many rows as fused block FP8 needs
        model = tiny(family, num_key_value_heads=4)
    model.save_pretrained(_root() / family)
    return _root() / family


def released(kind, family="llama"):
    if (_root() / f"{family}-{kind}").exists():
        return _root() / f"{family}-{kind}"
    if kind.startswith("exported_"):
        return _exported_by_modelopt(kind, family)
    return release(kind, original(family), _root() / f"{family}-{kind}")


def release(kind, source, folder):
    """Quantize the bf16 checkpoint `source`, into three shards with an index."""
    tensors, quantization = MAKERS[kind](_by_expert(read(source), kind))
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*safetensors*"))
    config = json.loads((source / "config.json").read_text())
    if "producer" in quantization:
        (folder / "hf_quant_config.json").write_text(json.dumps(quantization))
    else:
        config["quantization_config"] = quantization
    (folder / "config.json").write_text(json.dumps(config))
    write(folder, tensors)
    return folder


_DEEPSEEK = {
    "vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128,
    "num_hidden_layers": 2, "num_nextn_predict_layers": 1, "first_k_dense_replace": 1,
    "num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 128, "kv_lora_rank": 512,
    "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 2,
    "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "ep_size": 1,
    "moe_layer_freq": 1, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
    "scoring_func": "sigmoid", "topk_method": "noaux_tc", "max_position_embeddings": 163840,
    "rope_theta": 10000, "tie_word_embeddings": False, "torch_dtype": "bfloat16",
    "rope_scaling": {
        "type": "yarn", "factor": 40, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0,
        "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096,
    },
}  # fmt: skip
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048}


def deepseek_release(kind, family, folder):
    """With the maker's keys, not those that Transformers would write. Layer 2 is the MTP layer."""
    import transformers

    name, config = "DeepseekV3ForCausalLM", _DEEPSEEK
    if family == "deepseek_v32":
        name, config = "DeepseekV32ForCausalLM", config | _INDEXER
    if (own := getattr(transformers, name, None)) is None:
        pytest.skip(f"Transformers {transformers.__version__} has no {name}")
    with_mtp = own.config_class.from_dict(copy.deepcopy(config) | {"num_hidden_layers": 3})
    own(with_mtp).bfloat16().save_pretrained(folder / "bf16")
    config = config | {"model_type": family, "architectures": [name]}
    (folder / "bf16/config.json").write_text(json.dumps(config))
    return release(kind, folder / "bf16", folder / "release")


def _exported_by_modelopt(kind, family):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(original(family))
    config = {"exported_fp8": mtq.FP8_DEFAULT_CFG, "exported_nvfp4": mtq.NVFP4_DEFAULT_CFG}[kind]
    mtq.quantize(model, config, lambda model: model(tokens(8)))
    export_hf_checkpoint(model, export_dir=_root() / f"{family}-{kind}")
    return _root() / f"{family}-{kind}"


def write(folder, tensors):
    """A layer's codes and scales may end up in different shards, as they do in releases."""
    names, files = sorted(tensors), {}
    for index in range(3):
        file = f"model-{index + 1:05}-of-00003.safetensors"
        some = names[index * len(names) // 3 : (index + 1) * len(names) // 3]
        own = {name: tensors[name].contiguous().clone() for name in some}
        save_file(own, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(some, file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def read(folder):
    files = sorted(Path(folder).glob("*.safetensors"))
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def differing(found, expected):
    """The names of the tensors that one lacks, or that differ in dtype, shape or any bit."""

    def same(a, b):
        alike = (a.dtype, a.shape) == (b.dtype, b.shape)
        return alike and torch.equal(*(it.cpu().reshape(-1).view(torch.uint8) for it in (a, b)))

    found, expected = dict(found), dict(expected)
    both = found.keys() & expected.keys()
    wrong = {name for name in both if not same(found[name], expected[name])}
    return sorted(wrong | (found.keys() ^ expected.keys()))


def by_transformers(folder, **options):
    """Loaded dequantized, as Transformers' manual says."""
    import transformers

    method = json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]
    config = {
        "fp8": lambda: transformers.FineGrainedFP8Config(dequantize=True),
        "mxfp4": lambda: transformers.Mxfp4Config(dequantize=True),
        "compressed-tensors": lambda: transformers.CompressedTensorsConfig(run_compressed=False),
    }[method]()
    loader = transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, quantization_config=config, **options)
