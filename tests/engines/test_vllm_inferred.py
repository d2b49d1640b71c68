"""What is concluded of a vLLM without the plugin, and whether a held one can flush its encoder.

`test_vllm_cuda.py` holds these conclusions to the kernels that vLLM really chooses.
"""

import dataclasses
import functools
from types import SimpleNamespace

import modelopt.torch.quantization as mtq
import pytest
import torch
import transformers

import qexport
from qexport import UnsupportedError
from qexport.engines.base import Settings
from qexport.engines.vllm.control import LlmControl, has_encoder
from qexport.engines.vllm.inferred import check_server
from qexport.transport.deadline import Deadline
from tests.support.engines.pretend import model_of, server_info
from tests.support.exports import quantized

H100, B200, A100 = "hopper", "blackwell", "ampere"
ALLOWED = {"qexport_allow_activation_mismatch": True}


@functools.cache
def plan(recipe, layout="compressed-tensors", kind="dense"):
    return qexport.export_for_rollout(model_of(recipe, kind), layout=layout).plan


@pytest.mark.parametrize(
    ("sent", "gpu", "fault", "words", "remedy"),
    [
        (["fp8_block"], H100, {}, "fp8_block_ue8m0.*GEMM=0", {"VLLM_USE_DEEP_GEMM": False}),
        (["fp8_block", "fp8"], B200, {}, "on DeepGEMM", {"VLLM_USE_DEEP_GEMM": False}),
        (["mxfp4"], B200, {}, "--linear-backend marlin", {"linear_backend": "marlin"}),
        (["fp8"], H100, {"enable_eplb": True}, "without --enable-eplb", {}),
        (["fp8"], H100, {"cache_dtype": "fp8"}, "--kv-cache-dtype auto", {}),
        (["fp8"], B200, {"cache_dtype": "fp8_e4m3"}, "or bfloat16", {"cache_dtype": "bfloat16"}),
        (["fp8"], H100, {"linear_backend": "marlin"}, "without options that choose", {}),
        (["fp8_kv", "fp8"], H100, {}, "--kv-cache-dtype fp8_e4m3", {"cache_dtype": "fp8_e4m3"}),
        (["fp8_kv"], B200, {}, "FlashInfer.*TRITON_ATTN", {"attention_backend": "TRITON_ATTN"}),
        (["fp8_kv"], H100, {"attention_backend": "FLASHINFER"}, "FlashInfer", {}),
    ],
)
def test_a_refusal_and_its_remedy(sent, gpu, fault, words, remedy):
    with pytest.raises(UnsupportedError, match=words):
        check_server(plan(*sent), server_info(gpu, **fault))
    assert check_server(plan(*sent), server_info(gpu, **remedy)) == []


def test_a_gpu_without_the_format_is_refused_unless_that_is_accepted():
    with pytest.raises(UnsupportedError, match=r"unquantized in vLLM.*nvfp4_w4a16"):
        check_server(plan("nvfp4"), server_info(H100))
    assert check_server(plan("nvfp4"), server_info(B200)) == []
    assert check_server(plan("nvfp4_w4a16"), server_info(H100)) == []
    (note,) = check_server(plan("fp8_block"), server_info(A100, additional_config=ALLOWED))
    assert "unquantized in vLLM" in note


@pytest.mark.parametrize(
    ("recipe", "words"),
    [("fp8_block", "may run"), ("mxfp4", "GPU is not known"), ("fp8_kv", "backend is not known")],
)
@pytest.mark.parametrize("names", [None, "GPU 0: NVIDIA H100\nGPU 1: NVIDIA A100-SXM4-80GB"])
def test_what_cannot_be_known_is_noted(recipe, words, names):
    info = server_info(H100) | {"system_env": {"nvidia_gpu_models": names}}
    assert words in " ".join(check_server(plan(recipe), info))


def test_scales_of_activations_that_are_no_powers_of_two_are_noted():
    sent = plan("fp8_block_ue8m0")
    assert check_server(sent, server_info(B200)) == []
    assert check_server(sent, server_info(H100, VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER=False)) == []
    for info in (server_info(H100), server_info(B200, VLLM_USE_DEEP_GEMM=False)):
        assert "does not always round" in check_server(sent, info)[0]


def test_lora_is_noted():
    info = server_info(H100)
    info["vllm_config"]["lora_config"] = {"max_lora_rank": 16}
    (note,) = check_server(plan("fp8"), info)
    assert "LoRA enabled" in note


def as_qwen3_5(sent):
    return dataclasses.replace(sent, config={**sent.config, "model_type": "qwen3_5_text"})


def test_block_fp8_is_not_refused_where_vllm_passes_deep_gemm_over():
    sent, overridden = plan("fp8_block"), server_info(H100)
    overridden["vllm_config"]["kernel_config"]["linear_backend_per_quant"] = {
        "fp8_block_w8a8": "cutlass"
    }
    check_server(sent, overridden)
    check_server(dataclasses.replace(sent, dtype="float16"), server_info(H100))
    check_server(as_qwen3_5(sent), server_info(B200))
    for info in (server_info(H100), server_info(B200, linear_backend="deep_gemm")):
        with pytest.raises(UnsupportedError, match="on DeepGEMM"):
            check_server(as_qwen3_5(sent), info)
    (note,) = check_server(as_qwen3_5(plan("fp8_block_ue8m0")), server_info(B200))
    assert "does not always round" in note


def test_humming_is_refused_where_vllm_prefers_it():
    sent = plan("int4_w4a16", kind="mixture")
    with pytest.raises(UnsupportedError, match=r"Humming.*--linear-backend marlin --moe-backend"):
        check_server(sent, server_info(H100), (0, 35))
    marlin = server_info(H100, linear_backend="marlin", moe_backend="marlin")
    assert (
        check_server(sent, marlin, (0, 35)) == check_server(sent, server_info(B200), (0, 35)) == []
    )


def test_a_static_input_scale_in_mla_is_refused():
    def checked(model):
        sent = qexport.export_for_rollout(model, layout="compressed-tensors").plan
        return check_server(sent, server_info(H100))

    model = quantized("fp8", "deepseek_v3")
    with pytest.raises(UnsupportedError, match=r"rounds 1 to.*'\*kv_b_proj\*', enable: false"):
        checked(model)
    mtq.disable_quantizer(model, "*kv_b_proj*")
    assert checked(model) == []
    assert "without its activation quantizer" in checked(quantized("fp8_channel", "deepseek_v3"))[0]


def test_the_fp8_layout_keeps_mla_where_vllm_dequantizes_it_directly():
    sent = qexport.export_for_rollout(quantized("fp8", "deepseek_v3"), layout="fp8").plan
    with pytest.raises(UnsupportedError, match="rounds 1 to"):
        check_server(sent, server_info(H100))
    for info in (server_info("ada"), server_info(H100, VLLM_USE_DEEP_GEMM=False)):
        (note,) = check_server(sent, info)
        assert "without its activation quantizer" in note


def plan_for(family):
    config = transformers.AutoConfig.for_model(family).to_dict()
    return qexport.Plan("folded", False, torch.bfloat16, config, ())


def test_encoders_are_found_in_each_kind_of_config():
    families = ("llava", "qwen2_5_vl", "qwen2_audio", "qwen2_5_omni", "gemma3", "llama", "qwen3")
    assert [has_encoder(plan_for(it)) for it in families] == [True] * 5 + [False] * 2


def test_a_wrapper_must_be_able_to_reset_the_encoder_cache():
    calls, methods = [], ("collective_rpc", "reset_prefix_cache", "wake_up")
    wrapper = SimpleNamespace(**dict.fromkeys(methods, lambda *_: None))

    def flush(family, **settings):
        control = LlmControl(wrapper, Settings(**settings), Deadline(60))
        control.check(plan_for(family))
        if not settings:
            control.flush()

    flush("llama")
    flush("llava", flush_cache=False)
    with pytest.raises(UnsupportedError, match=r"reset_encoder_cache.*flush_cache=False"):
        flush("llava")
    wrapper.reset_encoder_cache = lambda: calls.append("reset")
    flush("llava")
    assert calls == ["reset"]
