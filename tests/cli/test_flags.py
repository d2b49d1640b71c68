"""A command's advice names its flags, and no Python argument."""

import ast
import re
from pathlib import Path

import modelopt.torch.opt as mto
import pytest
import transformers
import typer

import qexport
from qexport.cli import models
from qexport.cli.commands import app
from qexport.cli.flags import in_flags
from qexport.layouts import PACKED
from tests.support.exports import by_modelopt
from tests.support.models import smollm_folder, tiny

PACKAGE = Path(qexport.__file__).parent
REACHED = ("cli", "engines", "export", "layouts", "planning", "sources", "training", "transport")
REACHED += ("versions", "wire", "worker")
COMMANDS = typer.main.get_command(app).commands.values()
PARAMETERS = [it for command in COMMANDS for it in command.params]
FLAGS = {flag for it in PARAMETERS for flag in (*it.opts, *it.secondary_opts)}
NAMES = "|".join({it.name for it in PARAMETERS} - {"model", "version", "keep", "out", "export"})
PYTHON = re.compile(rf"(?<![\w-])({NAMES})=|`({NAMES}|api_key)`|\b(quantize|recalibrate)\(")
# No command has a sharded or unloaded model, nor gives these arguments.
UNREACHED = re.compile(
    "megatron|training/(unloaded|twin|fold)|sources/(folded|flat)|export/(export|state|recipe)"
    "|adapter|lora|cli/flags"
)
UNREACHED_TEXT = re.compile(
    "^<|^(bucket_size|layout)=|weights to measure|no weights yet|bridge|forward_loop\\(|Megatron"
)


def messages():
    """Each text in the source that is no docstring, with `X` for what it has filled in."""
    for path in (it for part in REACHED for it in sorted((PACKAGE / part).rglob("*.py"))):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        skipped = {id(it.value) for it in nodes if isinstance(it, ast.Expr)}
        skipped |= {id(v) for it in nodes if isinstance(it, ast.JoinedStr) for v in it.values}
        for node in nodes:
            if isinstance(node, ast.JoinedStr | ast.Constant) and id(node) not in skipped:
                text = "".join(map(piece, getattr(node, "values", [node])))
                if " " in text and not UNREACHED.search(str(path.relative_to(PACKAGE))):
                    yield text


def piece(node):
    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else ""
    return "'X'" if node.conversion == ord("r") else "X"


def test_every_message_is_put_in_flags_that_exist():
    found = [it for it in messages() if PYTHON.search(it) and not UNREACHED_TEXT.search(it)]
    assert len(found) > 40
    assert [it for it in map(in_flags, found) if PYTHON.search(it)] == []
    flag = re.compile(r"--[a-z-]+")
    added = {new for it in found for new in {*flag.findall(in_flags(it))} - {*flag.findall(it)}}
    assert added <= FLAGS


@pytest.mark.parametrize("recipe", ["fp8", "fp8_kv", "nvfp4", "int4_awq"])
def test_missing_data_is_found_before_the_weights_load(recipe, run, monkeypatch):
    monkeypatch.delattr(models, "load")
    assert "Give --calibration a JSON Lines" in run(f"export model out --recipe {recipe}", 1)


def test_missing_data_that_only_the_model_shows(run, tmp_path):
    (tmp_path / "r.yaml").write_text(
        "quant_cfg: [{quantizer_name: '*', enable: false},"
        " {quantizer_name: '*mlp*_quantizer', cfg: {num_bits: e4m3}}]"
    )
    said = run("export model out --recipe r.yaml", 1)
    assert "Give --calibration a JSON Lines" in said
    assert "calibration=" not in said


@pytest.mark.parametrize("layout", PACKED)
def test_a_plain_model_is_not_called_packed(layout, run):
    assert run(f"export model out --layout {layout}").startswith("folded export")
    assert f'nothing to pack as "{layout}"' in run.warnings
    assert run.warnings.endswith("Give --recipe.")


def test_following_the_advice_on_a_tokenizer_works(run, tmp_path):
    tiny(vocab_size=49152, num_hidden_layers=1).save_pretrained("model")
    transformers.AutoTokenizer.from_pretrained(smollm_folder()).save_pretrained("words")
    (tmp_path / "texts.jsonl").write_text('{"text": "Rivers run to the sea."}\n')
    line = "export model out --recipe fp8 --calibration texts.jsonl"
    assert "pass --tokenizer." in run(line, 1)
    assert "Saved" in run(f"{line} --tokenizer words")


def test_following_the_advice_on_fused_scales_works(run):
    mto.enable_huggingface_checkpointing()
    model = by_modelopt(tiny(), "FP8_DEFAULT_CFG")
    model.model.layers[0].self_attn.k_proj.weight_quantizer.amax *= 2
    model.save_pretrained("trained")
    said = run("export trained out --layout fp8", 1)
    assert "Add --recalibrate" in said
    assert "--layout folded" in said
    assert run("export trained out --layout fp8 --recalibrate").startswith("fp8 export")
