"""Each limit that the manual states, at the limit and one past it. The numbers are the manual's."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import qexport
from qexport import InputError
from qexport.arguments import check_timeout, user_path
from qexport.engines import http_pool
from qexport.training.calibration import forward_loop
from qexport.training.loaders import recipe_files
from qexport.training.loaders.recipes import load_recipe
from qexport.training.loaders.rows import read_rows
from qexport.wire.quantized_files import read_json
from tests.support.calibration import Recorder, fed, tokenizer
from tests.support.engines.workers import Workers, send
from tests.support.models import tiny

DOCS = Path(__file__).parents[1] / "docs"
RULE = "{quantizer_name: '*weight_quantizer', cfg: {num_bits: e4m3}}"


def stated(row, index=0):
    text = (DOCS / "recipes.md").read_text() + (DOCS / "limits.md").read_text()
    (cell,) = re.findall(rf"^\| {re.escape(row)} \| (.*)", text, re.MULTILINE)
    return int(re.findall(r"\d[\d,]*", cell)[index].replace(",", ""))


def holds_up_to(limit, attempt, message):
    attempt(limit)
    with pytest.raises(InputError, match=message):
        attempt(limit + 1)


def read(folder, text):
    (folder / "r.yaml").write_text(text)
    return recipe_files.read(folder / "r.yaml").content


def chain(folder, imports):
    (folder / "0.yaml").write_text(f"- {RULE}\n")
    for level in range(1, imports):
        (folder / f"{level}.yaml").write_text(f"imports: {{p: '{level - 1}'}}\n---\n- $import: p\n")
    return f"'{imports - 1}'"


def test_a_chain_of_imports(tmp_path):
    def attempt(imports, first=""):
        text = f"imports: {{{first}p: {chain(tmp_path, imports)}}}\nquant_cfg: [$import: p]"
        assert len(read(tmp_path, text)["quant_cfg"]) == 1

    limit = stated("Nesting, of YAML or of imports")
    holds_up_to(limit, attempt, "imports nest deeper")
    holds_up_to(limit, lambda n: attempt(n, "read_first: '20', "), "imports nest deeper")


def test_nesting(tmp_path):
    limit = stated("Nesting, of YAML or of imports")
    holds_up_to(limit, lambda n: read(tmp_path, "[" * n + "]" * n), "nests deeper")


def test_nesting_adds_up_over_imports(tmp_path):
    (tmp_path / "0.yaml").write_text("a: 1")
    for level in range(32):
        nested = "{cfg: " * 30 + "{$import: p}" + "}" * 30
        (tmp_path / f"{level + 1}.yaml").write_text(f"imports: {{p: '{level}'}}\ncfg: {nested}")
    with pytest.raises(InputError, match="nests deeper"):
        load_recipe(tmp_path / "32.yaml")


def test_a_recipes_characters_even_as_blank_lines(tmp_path):
    """Work that grew with the square of the blank lines would take half an hour."""
    limit = stated("A recipe with its imports")
    holds_up_to(limit, lambda n: read(tmp_path, "a: 1".ljust(n, "\n")), "characters")


def test_a_recipes_values(tmp_path):
    def attempt(values):
        thousands, rest = divmod(values - 1, 1000)  # a list counts too
        items = [f"&a [{'x,' * 999}]", *["*a"] * (thousands - 1), *["x"] * rest]
        read(tmp_path, f"[{','.join(items)}]")

    holds_up_to(stated("A recipe with its imports", 1), attempt, "values")


def test_imports_that_are_never_used_count_too(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.yaml").write_text(f"[&a [{'x,' * 999}], {'*a,' * 70}]")
    with pytest.raises(InputError, match="200,000 values"):
        read(tmp_path, "imports: {a: a, b: b, c: c}")


@pytest.mark.parametrize("bits", ["4", "e4m3 ", "four"])
def test_bits_as_text_are_named(bits):
    rules = [{"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": bits}}]
    with pytest.raises(InputError, match=f"num_bits of .* is the text '{bits}'"):
        qexport.quantize(tiny(), {"quant_cfg": rules, "algorithm": "max"})


def test_a_line_of_data(tmp_path):
    def attempt(characters):
        (tmp_path / "c.jsonl").write_text('{"text": "a"}'.ljust(characters) + "\r\n")
        assert len(list(read_rows(tmp_path / "c.jsonl"))) == 1

    holds_up_to(stated("A line of data"), attempt, "longer than the limit")


def test_the_rows_of_a_table(caplog):
    pyarrow = pytest.importorskip("pyarrow")
    limit = stated("A Parquet file, a frame or an Arrow table")
    for rows in (limit, limit + 1):
        assert len(fed(pyarrow.table({"input_ids": [[1]] * rows}))) == limit
        assert ("first 512 rows" in caplog.text) == (rows > limit)


def test_the_tokens_of_a_text():
    limit = stated("A text or chat")
    lengths = [len(row) for row in fed([" a" * (limit + more) for more in (-1, 0, 1)])]
    assert lengths == [limit - 1, limit, limit]


def passes(model, data):
    """With a model that computes nothing."""
    model.forward = lambda input_ids, **options: None
    forward_loop(model, data, tokenizer())(model)


@pytest.mark.parametrize("kind", ["no context", "short context", "long context", "learnt"])
def test_a_row_of_token_ids(kind):
    limit, model = stated("A row of token ids"), Recorder()
    if kind == "learnt":
        limit, config = 48, transformers.GPT2Config(n_positions=48, n_layer=1, n_embd=12)
        model = transformers.GPT2LMHeadModel(config)
    elif kind != "no context":
        limit = 2 * limit if kind == "long context" else limit
        model = tiny(max_position_embeddings=limit if kind == "long context" else 64)
    holds_up_to(limit, lambda n: passes(model, torch.ones(n, dtype=int)), f"limit is {limit:,}")


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ([10**6], "token id 1000000 is outside"),
        ("unbelievable", "outside the model's vocabulary"),
        ([1] * 10**6, "1,000,000 token ids"),
        ({"input_ids": [1], "attention_mask": [1, 1]}, "another shape"),
    ],
    ids=["id", "text", "million", "mask"],
)
def test_a_bad_last_row_is_refused_before_the_first_pass(last, message):
    model, calls = tiny(), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(InputError, match=rf"calibration\[30\]: .*{message}"):
        qexport.quantize(model, "fp8", calibration=[[1, 2]] * 30 + [last], tokenizer=tokenizer())
    assert calls == []


def test_a_json_file(tmp_path, monkeypatch):
    def attempt(nbytes):
        with (tmp_path / "config.json").open("wb") as file:
            file.truncate(nbytes)
        read_json(tmp_path / "config.json")

    monkeypatch.setattr(Path, "read_bytes", lambda path: b"{}")
    holds_up_to(stated("A JSON file of a quantized checkpoint") << 20, attempt, "256 MiB")


def test_a_path():
    holds_up_to(stated("A path"), lambda n: user_path("x" * n), "longer than")
    with pytest.raises(InputError, match="File name too long"):
        qexport.LocalEngine(Path("x" * 300))


def test_a_reply():
    assert stated("An engine's reply") == http_pool.LARGEST_REPLY  # see engines/test_http.py


def test_an_error():
    limit = stated("An error's message, and each of its notes")
    assert str(InputError("x" * limit)) == "x" * limit
    for text in ("x" * (limit + 1), "\x1b" * limit, "://" * 10**6):
        error = InputError(f"The thing {text} has a remedy.")
        error.add_note(text)
        assert re.fullmatch(r"The thing .* \[\.\.\.] .* has a remedy\.", str(error))
        assert max(len(str(error)), len(error.__notes__[0])) <= limit


def test_a_key_of_five_megabytes(tmp_path):
    (tmp_path / "c.jsonl").write_text(json.dumps({"k" * 5_000_000: "a"}))
    with pytest.raises(InputError, match="line 1: the row has no value") as caught:
        fed(tmp_path / "c.jsonl")
    assert len(str(caught.value)) < 500


def test_a_timeout(tmp_path):
    limit = stated("A `timeout`")
    assert [check_timeout(it) for it in (limit - 1, limit, limit + 1)] == [limit - 1, limit, limit]
    model = tiny()
    export = qexport.export_for_rollout(model, timeout=1e18)
    engine = qexport.LocalEngine(export.save(tmp_path / "start"))
    assert export.send(engine, timeout=1e18).version == 1
    assert export.send(qexport.VersionDirectory(tmp_path / "v"), timeout=1e18).version
    assert len(qexport.sample(engine, [[1, 2]], max_tokens=1, timeout=1e18).completions) == 1


def test_the_longest_timeout_fits_a_broadcasts_waits():
    with qexport.connect("vllm", Workers(), transport="broadcast", timeout=1e18) as engine:
        send(engine, version=3)
        assert engine.version == 3
