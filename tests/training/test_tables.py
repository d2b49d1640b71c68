"""Calibration data as RL users keep it."""

import itertools
import sys
from pathlib import Path

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import qexport
from qexport.training.loaders.tables import MAX_ROWS
from tests.support.calibration import fed, tokenizer
from tests.support.models import smollm

CHATS = [
    [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}],
    [{"role": "user", "content": "Ünïcode 🙂\nand lines"}],
]
VERL = [
    {
        "data_source": "openai/gsm8k",
        "prompt": chat,
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": "4"},
        "extra_info": {"split": "train", "index": index},
    }
    for index, chat in enumerate(CHATS)
]


def asked(*chats):
    template = tokenizer().apply_chat_template
    return [template(chat, add_generation_prompt=True).input_ids for chat in chats]


@pytest.fixture
def parquet(tmp_path):
    datasets.Dataset.from_list(VERL).to_parquet(tmp_path / "train.parquet")
    return tmp_path / "train.parquet"


KINDS = {
    "path": lambda path, data: path,
    "upper case": lambda path, data: str(path.rename(path.with_name("TRAIN.PARQUET"))),
    "frame": lambda path, data: pd.read_parquet(path),
    "arrow frame": lambda path, data: pd.read_parquet(path, dtype_backend="pyarrow"),
    "records": lambda path, data: pd.read_parquet(path).to_dict("records"),
    "series": lambda path, data: pd.read_parquet(path)["prompt"],
    "array": lambda path, data: pd.read_parquet(path)["prompt"].to_numpy(),
    "arrow": lambda path, data: pq.read_table(path),
    "dataset": lambda path, data: data,
    "column": lambda path, data: data["prompt"],
    "numpy format": lambda path, data: data.with_format("numpy"),
    "torch format": lambda path, data: data.with_format("torch"),
    "pandas format": lambda path, data: data.with_format("pandas"),
    "arrow format": lambda path, data: data.with_format("arrow"),
    "iterable": lambda path, data: data.to_iterable_dataset(),
    "splits": lambda path, data: datasets.DatasetDict(test=data.select([1]), train=data),
    "one split": lambda path, data: datasets.IterableDatasetDict(sft=data.to_iterable_dataset()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_verls_rows(parquet, kind):
    assert fed(KINDS[kind](parquet, datasets.Dataset.from_list(VERL))) == asked(*CHATS)


def test_quantize_measures_the_amax_of_a_parquet_file(parquet):
    model = qexport.quantize(smollm(layers=1), "fp8", calibration=parquet)
    plain, ids = smollm(layers=1).model, torch.tensor([*itertools.chain(*asked(*CHATS))])
    inputs = plain.layers[0].input_layernorm(plain.embed_tokens(ids))
    assert model.model.layers[0].self_attn.q_proj.input_quantizer.amax == inputs.abs().max()


def test_messages_win_over_the_prompt_that_they_begin_with(tmp_path):
    whole = [*CHATS[1], {"role": "assistant", "content": "Yes."}]
    rows = [
        {"prompt": CHATS[1][0]["content"], "messages": whole},
        {"prompt": "No messages", "messages": []},
        {"prompt": None, "messages": CHATS[0]},
        {"prompt": "Only a prompt"},
    ]
    texts = tokenizer()(["No messages", "Only a prompt"]).input_ids
    expected = [tokenizer().apply_chat_template(whole).input_ids, texts[0], *asked(CHATS[0])]
    frame = pd.DataFrame(rows)
    frame.to_json(tmp_path / "c.jsonl", orient="records", lines=True)
    frame.to_parquet(tmp_path / "c.parquet")
    for data in (rows, frame, pd.read_parquet(tmp_path / "c.parquet"), *tmp_path.iterdir()):
        assert fed(data) == [*expected, texts[1]]


def test_keys_that_a_table_adds_to_a_message_do_not_reach_the_template(tmp_path, monkeypatch):
    template = "{% for m in messages %}{{ m.content }}{{ '!' if 'name' in m }}{% endfor %}"
    monkeypatch.setattr(tokenizer(), "chat_template", template)
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    chat = [{"role": "user", "content": parts[:1], "name": "n"}, {"role": "user", "content": parts}]
    pd.DataFrame({"messages": [chat]}).to_parquet(tmp_path / "c.parquet")
    for data in (tmp_path / "c.parquet", pd.read_parquet(tmp_path / "c.parquet")):
        assert fed(data) == [tokenizer()("b!bc").input_ids]


@pytest.mark.filterwarnings("error")
def test_token_ids_lose_their_padding(tmp_path):
    table = pa.table({"input_ids": [[0, 5, 6], [7, 8]], "attention_mask": [[0, 1, 1], [1, 1]]})
    pq.write_table(table, tmp_path / "c.parquet")
    assert fed(tmp_path / "c.parquet") == fed(table.to_pandas()) == [[5, 6], [7, 8]]


def test_a_list_of_files_is_not_taken_for_texts(parquet, tmp_path):
    (tmp_path / "more rows.jsonl").write_text('{"input_ids": [5, 6]}')
    for kind in (str, Path):
        files = [kind(parquet), kind(tmp_path / "more rows.jsonl")]
        assert fed(files) == [*asked(*CHATS), [5, 6]]
    with pytest.raises(qexport.InputError, match=r"'data/train\.parquet' does not exist"):
        fed(["data/train.parquet"])
    assert fed(["Open train.parquet"]) == [tokenizer()("Open train.parquet").input_ids]


def test_a_data_set_is_used_whole(caplog):
    expected = [[number] for number in range(MAX_ROWS + 40)]
    data = datasets.Dataset.from_dict({"input_ids": expected})
    assert fed(data.take(MAX_ROWS)) == expected[:MAX_ROWS]
    assert not caplog.text
    kinds = (data, data.to_iterable_dataset(), data["input_ids"], datasets.DatasetDict(train=data))
    for given in kinds:
        assert fed(given) == expected
    assert caplog.text.count("For fewer, pass dataset.take(512)") == len(kinds)


def test_only_the_first_rows_of_a_table_are_read(tmp_path, caplog):
    expected = [[number] for number in range(MAX_ROWS)]
    assert fed(pa.table({"input_ids": expected})) == expected
    assert not caplog.text

    path, table = tmp_path / "c.parquet", pa.table({"input_ids": [[n] for n in range(3000)]})
    pq.write_table(table, path, row_group_size=200)
    last = pq.read_metadata(path).row_group(14).column(0)
    with path.open("r+b") as file:
        file.seek(last.dictionary_page_offset)
        file.write(b"\xff" * last.total_compressed_size)
    with pytest.raises(OSError, match="page header"):
        pq.read_table(path)
    assert fed(path) == fed(table.to_pandas()) == fed(table) == expected
    assert caplog.text.count("Calibrating on the first 512 rows") == 3


def test_what_cannot_be_used_is_refused(parquet, tmp_path, monkeypatch):
    (tmp_path / "cut.parquet").write_bytes(parquet.read_bytes()[:-20])
    (tmp_path / "empty.parquet").touch()
    pd.DataFrame({"Prompt": ["a"], "answer": [1]}).to_parquet(tmp_path / "other.parquet")
    pd.DataFrame({"prompt": ["a", None]}).to_parquet(tmp_path / "gap.parquet")
    pd.DataFrame({"prompt": ["a"]}).head(0).to_parquet(tmp_path / "none.parquet")
    data = datasets.Dataset.from_list(VERL)
    for given, message in [
        (tmp_path / "cut.parquet", r"cut\.parquet: cannot be read as Parquet"),
        (tmp_path / "empty.parquet", "cannot be read as Parquet"),
        (tmp_path / "trian.parquet", r"does not exist. Did you mean '.*train\.parquet'"),
        (tmp_path / "other.parquet", r"\['Prompt', 'answer'\]. Did you mean 'prompt'"),
        (tmp_path / "gap.parquet", r"gap\.parquet\[1\]: the row has no value"),
        (tmp_path / "none.parquet", r"none\.parquet has no rows"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "'text' appears twice"),
        (pd.DataFrame({"prompt": [4]}), r"calibration\[0\]: 'prompt' must be a string"),
        ([{"input_ids": [5, 6], "attention_mask": [None, 1]}], "attention_mask must hold 1"),
        ([{"input_ids": [5, 6], "attention_mask": [torch.nan, 1]}], "attention_mask must hold 1"),
        (datasets.DatasetDict(a=data, b=data), r"splits \['a', 'b'\]"),
    ]:
        with pytest.raises(qexport.InputError, match=message):
            fed(given)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(qexport.InputError, match="pip install pyarrow"):
        fed(parquet)
