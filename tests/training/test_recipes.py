import copy
import logging
import subprocess
import sys

import modelopt.recipe
import modelopt.torch.quantization as mtq
import pytest
from modelopt.torch.quantization.config import QuantizeConfig

import qexport
from qexport.compat.modelopt import RELEASE
from qexport.training.loaders.recipe_files import modelopt_folder, modelopt_names
from qexport.training.loaders.recipes import FOLDER, load_recipe, shipped_recipes
from tests.support.models import tiny, tokens, train

TEXT = (FOLDER / "fp8_block.yaml").read_text()
RULES = "quant_cfg:\n  - {quantizer_name: '*weight_quantizer', cfg: {num_bits: e4m3}}\n"
SNIPPET = "# modelopt-schema: modelopt.torch.quantization.config.QuantizerCfgListConfig\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(25))
IMPORTING = "imports: {fp8: configs/numerics/fp8}\n" + TEXT.replace(
    "num_bits: e4m3", "$import: fp8"
)
HAS_PARTS = (modelopt_folder() / "configs/numerics/fp8.yaml").exists()
needs_parts = pytest.mark.skipif(not HAS_PARTS, reason="ModelOpt 0.44 ships no parts to import")
FP8_KV = "fp8_default-kv_fp8" if HAS_PARTS else "fp8_default-fp8_kv"
THEIRS = sorted(
    str(path.relative_to(modelopt_folder()).with_suffix(""))
    for pattern in ("**/ptq/*.yaml", "**/qad/*.yaml", "configs/ptq/presets/*/*.yaml")
    for path in modelopt_folder().glob(pattern)
)


def content(recipe):
    loaded = load_recipe(recipe)
    rules = [rule if isinstance(rule, dict) else rule.model_dump() for rule in loaded.rules]
    return rules, loaded.algorithm


@pytest.mark.parametrize("name", shipped_recipes())
def test_modelopt_reads_our_recipes_as_we_do(name):
    theirs = modelopt.recipe.load_recipe(FOLDER / f"{name}.yaml")
    assert theirs.description == shipped_recipes()[name]
    assert content(name) == content(theirs)
    # ModelOpt has no setting for power-of-two scales. It runs every other recipe alone.
    assert ("backend" in (FOLDER / f"{name}.yaml").read_text()) == (name == "fp8_block_ue8m0")


def test_listing_recipes_loads_no_large_library():
    code = (
        "import sys; from qexport.training.loaders.recipes import shipped_recipes as names;"
        "print(len(names()), sorted({'torch', 'modelopt'} & set(sys.modules)))"
    )
    count = len(list(FOLDER.glob("*.yaml")))
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == f"{count} []\n"


def test_modelopts_recipes_go_by_their_names():
    expected = content(modelopt.recipe.load_recipe(f"general/ptq/{FP8_KV}"))
    assert content(f"general/ptq/{FP8_KV}") == content(FP8_KV) == expected


@pytest.mark.skipif(not (modelopt_folder() / "model_type").exists(), reason="nothing has moved yet")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("folder", "former"),
    [
        ("model_type", "huggingface"),
        ("models", "huggingface/models"),
        ("models", "model_type/models"),
    ],
)
def test_modelopts_recipes_go_by_their_former_names_too(tmp_path, monkeypatch, folder, former):
    current = next(name for name in THEIRS if name.startswith(f"{folder}/") and "-kv_" in name)
    name = former + current.removeprefix(folder)
    expected = content(modelopt.recipe.load_recipe(name))
    (tmp_path / "alias.yaml").write_text(f"imports: {{base: {name}}}\n$import: base\n")
    assert content(name) == content(f"{name}.yaml") == content(tmp_path / "alias.yaml") == expected

    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / f"{name}.yaml").write_text(TEXT)
    assert content(name) == content("fp8_block") != expected


def test_imports_expand_as_in_modelopts_own_loader():
    for path in modelopt_folder().glob("general/ptq/*.yaml"):
        if "export" not in path.name:
            assert content(path) == content(modelopt.recipe.load_recipe(path)), path.name


@pytest.mark.skipif(RELEASE < (0, 49), reason="the shipped exclusions are those of ModelOpt 0.49")
@pytest.mark.parametrize("family", ["gpt2", "mixtral", "deepseek_v3"])
def test_shipped_recipes_leave_out_what_modelopts_own_do(tmp_path, family):
    others = ("*embed*", "*.gate.*", "*conv[123]d*", "*vision*")
    (tmp_path / "r.yaml").write_text(
        "imports: {usual: configs/ptq/units/default_disabled_quantizers}\n"
        + TEXT.partition("    # The head")[0]
        + "    - $import: usual\n"
        + "".join(f"    - {{quantizer_name: '{each}', enable: false}}\n" for each in others)
    )

    def enabled(recipe):
        modules = qexport.quantize(tiny(family), recipe).named_modules()
        return {name for name, each in modules if getattr(each, "is_enabled", False)}

    assert enabled("fp8_block") == enabled(tmp_path / "r.yaml")


def test_shipped_recipes_end_with_the_same_exclusions():
    texts = [(FOLDER / f"{name}.yaml").read_text() for name in shipped_recipes()]
    assert len({text[text.index("# The head") :] for text in texts}) == 1


def test_a_config_is_not_changed():
    config = copy.deepcopy(mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG)
    model = qexport.quantize(tiny(), config)
    model.model.layers[0].mlp.up_proj.input_quantizer.disable()
    assert config == mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("r.yaml", TEXT.encode("utf-8-sig")),
        ("r.yml", TEXT.encode("utf-16")),
        ("r.yaml", TEXT.encode("utf-16-be")),
        ("R.YAML", TEXT.replace("\n", "\r\n").encode()),
        ("r.yaml", ("\n\n" + TEXT.replace("\n", "  \n\n") + "\n").encode()),
        ("r.yaml", TEXT.partition("\n")[2].encode()),
        ("my recipe.txt", ("---\n" + TEXT + "...\n").encode()),
    ],
    ids=["bom", "utf-16", "utf-16-be", "crlf", "blank-lines", "no-schema", "markers"],
)
def test_files_as_people_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert content(tmp_path / name) == content(str(tmp_path / name)) == content("fp8_block")


def test_imports_are_found_beside_the_recipe_in_any_encoding(tmp_path):
    rule = "- {quantizer_name: '*weight_quantizer', cfg: {num_bits: e4m3}}\n"
    (tmp_path / "part.yaml").write_text(SNIPPET + rule, "utf-16")
    (tmp_path / "quantize.yaml").write_text("imports: {p: part}\nquant_cfg: [{$import: p}]\n")
    (tmp_path / "plain.yaml").write_text(RULES)
    assert content(tmp_path / "quantize") == content(tmp_path) == content(tmp_path / "plain.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("quantize:", "quantise:"), "'quantise'. Did you mean 'quantize'"),
        (TEXT.replace("quant_cfg", "quant_cgf"), "Did you mean 'quant_cfg'"),
        (TEXT.replace("block_sizes", "block_size"), "'block_size' in .* mean 'block_sizes'"),
        (TEXT.replace("enable: false", "enabled: false"), "Did you mean 'enable'"),
        (TEXT.replace("quantizer_name", "quantiser_name"), "Did you mean 'quantizer_name'"),
        (TEXT.replace("algorithm: max", "algorithm: awq_light"), "Did you mean 'awq_lite'"),
        (RULES + "algorithm: {method: awq_lite, alpha_stp: 1}", "Did you mean 'alpha_step'"),
        (RULES + "algorithm: {alpha_step: 1}", "no algorithm"),
        pytest.param(
            IMPORTING.replace("$import: fp8", "$import: fp_8"),
            "Did you mean 'fp8'",
            marks=needs_parts,
        ),
        (
            IMPORTING.replace("numerics/fp8", "numeric/fp8"),
            "Did you mean 'configs/numerics/fp8'" if HAS_PARTS else "Write its rules in place",
        ),
        (TEXT.replace("recipe_type: ptq", "recipe_type: qat"), "recipe_type is 'qat'"),
        (TEXT + "---\n" + TEXT + "---\n" + TEXT, "several YAML documents"),
        (TEXT.replace("'*weight_quantizer'", "*weight_quantizer"), r"line \d+: .*Put quotes"),
        (RULES.replace("  -", "\t-"), "line 2: .*not tabs"),
        (TEXT.replace("algorithm: ", "algorithm:\xa0"), "no-break space"),
        (RULES.replace("e4m3", "e9m9"), "num_bits|FPx"),
        (RULES.replace("e4m3", "'4'"), "num_bits of .* is the text '4'"),
        (
            RULES.replace("e4m3", "e4m3, block_sizes: {-1: 32, type: dynamic, scale_bits: '8'}"),
            "scale_bits",
        ),
        (RULES + RULES, "line 3: the key 'quant_cfg' appears twice"),
        (RULES[:-4], "line [23]: not valid YAML"),
        (RULES + "x: !!python/name:len", "not valid YAML"),
        (RULES + "x: !!int y", "not valid YAML"),
        ("imports: [a]\n" + RULES, "imports must map names to paths"),
        ("imports:\n  a:\xa0b\n" + RULES, "no-break"),
        ("imports: {me: r.yaml}\n" + RULES, "imports itself"),
        ("algorithm: max", "no quant_cfg"),
        ("metadata: {description: x}", "quantize"),
        ("", "holds no recipe"),
        ("fp8", "holds no recipe"),
        (BOMB, "limit of 200,000 values"),
        ("a: &a [*a]", "limit of 200,000 values"),
        ("[" * 33 + "]" * 33, "limit of 32 levels"),
        ("[" * 100_000, "nest"),
        (RULES + "#\n" * 600_000, "limit of 1,048,576 characters"),
    ],
    ids=lambda value: value[-24:],
)
def test_mistakes_get_one_line_that_names_the_file(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(qexport.InputError, match=message) as caught:
        load_recipe(tmp_path / "r.yaml")
    assert str(caught.value).startswith(str(tmp_path / "r.yaml"))
    assert "\n" not in str(caught.value)


def test_imports_that_multiply_are_refused(tmp_path):
    (tmp_path / "0.yaml").write_text(SNIPPET + "- {quantizer_name: x, enable: false}\n")
    for level in range(30):
        text = f"imports: {{p: '{level}'}}\n---\n- $import: p\n- $import: p\n"
        (tmp_path / f"{level + 1}.yaml").write_text(SNIPPET + text)
    with pytest.raises(qexport.InputError, match="limit of 200,000 values"):
        load_recipe(tmp_path / "30.yaml")


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("nvfp4-w4a16", "Did you mean 'nvfp4_w4a16'"),
        ("FP8", "Did you mean 'fp8'"),
        (f"general/ptq/{FP8_KV.replace('-', '_')}", f"Did you mean 'general/ptq/{FP8_KV}'"),
        (str(FOLDER / "mxfp.yaml"), r"Did you mean '.*mxfp[48]\.yaml'"),
        ("", "qexport's recipes are fp8, "),
        ("x" * 5000, "no recipe or file"),
        (None, "not a NoneType"),
        ({"quant_cgf": []}, "Did you mean 'quant_cfg'"),
        ("general/speculative_decoding/eagle3", "speculative decoding"),
        ("general/auto_quantize/nvfp4_fp8_at_5p4bits", "a search for formats"),
        ("general/ptq/nvfp4_experts_only-kv_fp8_layerwise_export", "export_dir"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_what_is_no_recipe_is_refused(recipe, message):
    theirs = message in ("a search for formats", "export_dir")
    if theirs and not (modelopt_folder() / f"{recipe}.yaml").exists():
        pytest.skip(f"this ModelOpt has no {recipe}")
    with pytest.raises(qexport.QExportError, match=message):
        load_recipe(recipe)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_every_ptq_recipe_of_modelopts_trains_or_is_refused_with_the_reason(caplog):
    caplog.set_level(logging.ERROR)
    reasons = "cannot run .* on cpu|quantizes nothing|of the quantization group|divisible by 256"
    reasons += "|a part for recipes|export_dir"
    trained = set()
    for name in THEIRS:
        model = tiny("qwen3_moe" if "expert" in name else "llama", num_hidden_layers=1)
        try:
            qexport.quantize(model, name, calibration=tokens(1, 8))
        except qexport.UnsupportedError:
            with pytest.raises(qexport.UnsupportedError, match=reasons):
                raise
        else:
            qexport.recalibrate(train(model))
            assert model(tokens()).logits.isfinite().all(), name
            trained.add(name)
    assert len(trained) > len(THEIRS) / 2
    assert f"general/ptq/{FP8_KV.replace('fp8_default', 'nvfp4_default')}" in trained


def test_a_recipe_object_that_asks_for_a_search_is_refused():
    searches = [name for name in modelopt_names("**/*.yaml") if "auto_quantize/" in name]
    if not searches:
        pytest.skip("this ModelOpt has no such recipes")
    recipe = modelopt.recipe.load_recipe(searches[0])
    # One that also has a `quantize` section, for the layers that the search leaves alone.
    with_rules = recipe.model_copy(update={"quantize": QuantizeConfig(**mtq.FP8_DEFAULT_CFG)})
    for each in (recipe, with_rules, with_rules.model_dump()):
        with pytest.raises(qexport.UnsupportedError, match="a search for formats"):
            load_recipe(each)
