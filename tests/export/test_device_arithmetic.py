"""On a GPU, the export is what ModelOpt's own kernels give there."""

import pytest
import torch
from modelopt.torch.quantization import extensions, tensor_quant

import qexport
from qexport.formats import ExtensionScheme, Scheme
from qexport.kernels import selfcheck
from qexport.sources import quantizers
from qexport.training.loaders.recipes import FOLDER
from tests.support.device_arithmetic import (
    EVERY_MANTISSA,
    TELLING,
    hard_model,
    quantized_matrices,
    trained,
    without_fallback,
    wrong_values,
)
from tests.support.exports import PACKED_LAYOUTS
from tests.support.quantizers import modelopt_quantizer
from tests.support.sweeps import slow

pytestmark = pytest.mark.gpu

CT = "compressed-tensors"
BY_ROWS = ("fp8_channel", "int8_w8a8", "int4_w4a16", "int4_awq", "mxfp4", "mxfp8")
BY_BLOCKS = ("fp8_block", "fp8_block_ue8m0")
BY_TENSORS = ("fp8", "fp8_kv", "nvfp4", "nvfp4_w4a16", "nvfp4_experts")
BLOCKS = {"hidden_size": 128, "head_dim": 128}


def mantissas_of(amax):
    return set((torch.frexp(amax.float().cpu()).mantissa * 256).flatten().tolist())


def assert_exact(model, layouts):
    """With the fused kernels, too. Only their self-check may call the trainer's quantizer."""
    expected = trained(model)
    for layout in layouts:
        export = qexport.export_for_rollout(model, layout=layout)
        if layout == layouts[0]:
            dict(export)
        with without_fallback():
            assert wrong_values(export.plan, dict(export), expected) == {}, layout


def experts(recipe, mantissas, **sizes):
    """A mixture with two matrices an expert, and one of them for each mantissa."""
    sizes = {"moe_intermediate_size": 32, "num_experts": len(mantissas) // 2, **sizes}
    model = hard_model(recipe, "qwen3_moe", mantissas, **sizes)
    peaks = [it.abs().max() for names, it, _ in quantized_matrices(model) if "experts" in names[0]]
    assert mantissas_of(torch.stack(peaks)) == set(mantissas)
    return model


def test_every_recipe_is_tried():
    recipes = {path.stem for path in FOLDER.glob("*.yaml")}
    recipes.remove("mxfp4_experts")  # it has the quantizer of mxfp4
    assert recipes == {*BY_ROWS, *BY_BLOCKS, *BY_TENSORS}


@pytest.mark.parametrize("recipe", BY_ROWS)
def test_every_mantissa_of_a_rows_amax(recipe):
    model = hard_model(recipe, mantissas=[255], intermediate_size=128)
    assert mantissas_of(model.model.layers[0].mlp.up_proj.weight.abs().amax(1)) == {*EVERY_MANTISSA}
    assert_exact(model, ("folded", CT))


@pytest.mark.parametrize("recipe", BY_TENSORS)
def test_the_telling_mantissas_of_a_tensors_amax(recipe):
    assert_exact(experts(recipe, TELLING), ("folded", CT))


@pytest.mark.parametrize(("recipe", "width"), zip(BY_BLOCKS, (256, 128), strict=True))
def test_grids_of_one_block_one_row_and_one_column(recipe, width):
    assert_exact(hard_model(recipe, **BLOCKS, intermediate_size=width), ("folded", CT))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", [*BY_TENSORS, *BY_BLOCKS])
def test_every_mantissa_of_a_tensors_or_a_blocks_amax(recipe):
    sizes = {**BLOCKS, "moe_intermediate_size": 128} if recipe in BY_BLOCKS else {}
    assert_exact(experts(recipe, EVERY_MANTISSA, **sizes), ("folded", PACKED_LAYOUTS[recipe][-1]))


@pytest.mark.parametrize("fused", [False, *slow(True)])
def test_one_row_of_blocks_in_a_layer_that_has_two(fused, monkeypatch):
    """Gate and up have one row each, which alone the extension would round. Together it cannot."""
    sizes = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 128}
    model = experts("fp8_block", TELLING[:4], **sizes)
    if not fused:
        monkeypatch.setattr(selfcheck, "agrees", lambda *arguments: False)
    export = qexport.export_for_rollout(model, layout=CT)
    assert wrong_values(export.plan, dict(export), trained(model)) == {}


@pytest.mark.parametrize("recipe", ["fp8", "int4_w4a16"])
def test_without_the_extensions_modelopts_python_counts(recipe, monkeypatch):
    for load in (extensions.get_cuda_ext, extensions.get_cuda_ext_fp8):
        monkeypatch.setattr(load, "extension", None, raising=False)
    assert_exact(hard_model(recipe), ("folded", CT))


def test_int4_at_the_smallest_amax_that_the_extension_keeps():
    model = hard_model("int4_w4a16")
    down = model.model.layers[0].mlp.down_proj.weight.data
    for row, amax in enumerate([2.0**-24, 2.0**-24 * 255 / 256, 2.0**-24 * 129 / 128]):
        down[row] = torch.linspace(-amax, amax, 32).repeat(2)
    qexport.recalibrate(model)
    kept = trained(model)["model.layers.0.mlp.down_proj.weight"][:3].any(dim=1)
    assert kept.tolist() == [True, False, True]
    assert_exact(model, ("folded", CT))
    assert qexport.export_for_rollout(model, layout=CT).verify().ok


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "mxfp4"])
def test_verify_ignores_the_sign_of_a_zero(recipe):
    model = hard_model(recipe)
    for layout in ("folded", CT):
        report = qexport.export_for_rollout(model, layout=layout).verify()
        assert report.ok, report
        assert {layer.reference for layer in report.layers} == {"modelopt", "tensor"}


@pytest.mark.filterwarnings("ignore:qexport's kernel for nvfp4")
@pytest.mark.parametrize("mantissas", [TELLING, *slow(EVERY_MANTISSA)], ids=["telling", "every"])
def test_nvfp4_below_compute_capability_8_9(mantissas, monkeypatch):
    """ModelOpt then rounds with its CUDA extension, whose scales come from doubles."""
    monkeypatch.setattr(tensor_quant, "DISABLE_TRITON_KERNEL", True)
    model = experts("nvfp4_w4a16", mantissas, hidden_size=64)
    expected = trained(model)
    for layout in ("folded", CT):
        export = qexport.export_for_rollout(model, layout=layout)
        assert wrong_values(export.plan, dict(export), expected) == {}
        assert export.verify().ok


@pytest.mark.parametrize("block", [(0, 0), (1, 0), (1, 32), (32, 32)], ids=str)
@pytest.mark.parametrize("mantissa", [252, *slow(138, 129)])
def test_the_self_check_sees_a_trainer_that_differs_at_one_mantissa(mantissa, block):
    scheme, device = ExtensionScheme("fp8", block), torch.device("cuda", 0)
    extension = quantizers.reference(modelopt_quantizer(Scheme("fp8", block), torch.ones(())))

    def trainer(matrix, amax):
        in_python = extension(matrix.cpu(), amax.cpu()).to(device)
        odd = (torch.frexp(amax.float()).mantissa * 256 == mantissa).reshape(amax.shape or (1, 1))
        for axis in (0, 1):
            odd = odd.repeat_interleave(scheme.block_in(*matrix.shape)[axis], axis)
        return torch.where(odd[: len(matrix)], in_python, extension(matrix, amax))

    found = selfcheck.problem(device, scheme, torch.bfloat16, trainer)
    assert found == ("folds differently from the trainer" if mantissa in TELLING else None)
