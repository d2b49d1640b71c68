import gzip
import json
import tracemalloc

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qexport
from qexport.training.calibration import MAX_TOKENS, forward_loop
from qexport.training.loaders.rows import MAX_LINE, read_rows
from tests.support.calibration import Recorder, fed, tokenizer
from tests.support.models import smollm, tiny

TEXTS = ["Two plus two is four.", "Ünïcode\u2028and 🙂\nlines"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
CLEAN = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


FILES = {
    "clean.jsonl": CLEAN.encode(),
    "bom.jsonl": CLEAN.encode("utf-8-sig"),
    "joined.jsonl": b"".join(row.encode("utf-8-sig") + b"\n" for row in CLEAN.split("\n")),
    "utf16.jsonl": CLEAN.encode("utf-16"),
    "utf16le.jsonl": CLEAN.encode("utf-16-le"),
    "utf16be.jsonl": CLEAN.encode("utf-16-be"),
    "utf32.jsonl": CLEAN.encode("utf-32"),
    "CRLF.JSONL": CLEAN.replace("\n", "\r\n").encode(),
    "cr.jsonl": CLEAN.replace("\n", "\r").encode(),
    "blank.jsonl": ("\n \n" + CLEAN.replace("\n", "\n\t\n")).encode(),
    "unended.jsonl": CLEAN.rstrip().encode(),
    "packed.jsonl.gz": gzip.compress(CLEAN.encode()),
    "PACKED.JSONL.GZ": gzip.compress(CLEAN.encode("utf-16")),
    "unpacked.jsonl.gz": CLEAN.encode(),
    "misnamed.jsonl": gzip.compress(CLEAN.encode()),
    "prompts.jsonl": lines(*({"prompt": text, "answer": 4} for text in TEXTS)),
    "table.jsonl": lines({"text": TEXTS[0], "prompt": None}, {"text": ""}, TEXTS[1]),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert fed(tmp_path / name) == fed(str(tmp_path / name)) == tokenizer()(TEXTS).input_ids


def test_chats_go_through_the_template(tmp_path):
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    (tmp_path / "c.jsonl").write_bytes(lines({"messages": CHAT}, {"prompt": parts}))
    whole = tokenizer().apply_chat_template(CHAT).input_ids
    asked = tokenizer().apply_chat_template(CHAT[:1], add_generation_prompt=True).input_ids
    assert fed(tmp_path / "c.jsonl") == fed([CHAT, CHAT[:1]]) == [whole, asked]


def test_data_in_memory():
    expected = tokenizer()(TEXTS).input_ids
    padded = tokenizer()(TEXTS, padding=True, return_tensors="pt")
    for data in (TEXTS, [{"text": text} for text in TEXTS], expected, padded, [padded]):
        assert fed(data) == expected
    ids = torch.tensor([[1, 2], [3, 4]], dtype=torch.int32)
    assert fed(ids) == fed(list(ids)) == fed(ids.numpy()) == [[1, 2], [3, 4]]
    assert len(fed(["word " * 100_000])[0]) == MAX_TOKENS


def test_a_generator_serves_every_pass():
    model = Recorder()
    loop = forward_loop(model, (text for text in TEXTS), tokenizer())
    loop(model)
    loop(model)
    assert model.seen == 2 * tokenizer()(TEXTS).input_ids


def test_the_models_own_tokenizer_is_the_default(tmp_path):
    (tmp_path / "c.jsonl").write_text(CLEAN, "utf-8")
    model = qexport.quantize(smollm(layers=1), "fp8", calibration=tmp_path / "c.jsonl")
    layer, plain = model.model.layers[0], smollm(layers=1).model
    ids = torch.tensor([each for row in tokenizer()(TEXTS).input_ids for each in row])
    inputs = plain.layers[0].input_layernorm(plain.embed_tokens(ids))
    assert layer.self_attn.q_proj.input_quantizer.amax == inputs.abs().max()
    with pytest.raises(qexport.InputError, match="pass tokenizer="):
        qexport.quantize(tiny(), "fp8", calibration=TEXTS)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b'{"text": "cut he', "the row is cut"),
        (b'{"text": "a"}{"text": "b"}', "one whole JSON object"),
        (b'{"text": "a", "messages": []}', "both 'text' and 'messages'"),
        (b'{"text": "a", "text": "b"}', "'text' appears twice"),
        (b'{"Text": "a"}', "Did you mean 'text'"),
        (b'{"text": 4}', "must be a string, not int"),
        (b'{"messages": "Hi"}', "must be a list"),
        (b'{"messages": [{"from": "human"}]}', "each message must be like"),
        (b'{"messages": [{"role": "user", "content": [{"image": "a"}]}]}', "forward_loop"),
        (b'[{"text": "a"}]', "one to a line"),
        (b'{"text": "caf\xe9"}', "not valid UTF-8"),
        (b'{"text": "\\ud83d"}', "half of a surrogate pair"),
        (b'{"input_ids": [1.5]}', "integer token ids"),
        (b'{"input_ids": [-100]}', "token id -100"),
        (b'{"a": ' + b"[" * 100_000, "nests too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_row_is_an_error_with_its_line(tmp_path, row, message):
    (tmp_path / "c.jsonl").write_bytes(CLEAN.encode() + b"\n" + row)
    with pytest.raises(qexport.InputError, match=rf"c\.jsonl, line 4: .*{message}"):
        fed(tmp_path / "c.jsonl")


def test_what_is_no_data_is_refused(tmp_path):
    (tmp_path / "empty.jsonl").write_text("\n\n")
    (tmp_path / "cut.jsonl.gz").write_bytes(FILES["packed.jsonl.gz"][:-6])
    (tmp_path / "long.jsonl.gz").write_bytes(gzip.compress(b"x" * (MAX_LINE + 1), 1))
    for data, message in [
        (tmp_path / "empty.jsonl", "has no rows"),
        (tmp_path / "emtpy.jsonl", r"does not exist. Did you mean '.*empty\.jsonl'"),
        (tmp_path / "cut.jsonl.gz", "cut or damaged"),
        (tmp_path / "long.jsonl.gz", "line 1: longer than the limit of 16,777,216"),
        (tmp_path, "not a regular file"),
        ("A sentence. " * 500, "put them in a list"),
        ([], "has no rows"),
        ([[]], "has no tokens"),
        ([None], r"calibration\[0\]: expected a text"),
        (torch.rand(2, 3), "integer token ids"),
        (7, "not int"),
    ]:
        with pytest.raises(qexport.InputError, match=message):
            fed(data)


def test_a_file_is_streamed(tmp_path):
    (tmp_path / "c.jsonl.gz").write_bytes(gzip.compress(lines({"text": "x" * 10_000}) * 2000, 1))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_rows(tmp_path / "c.jsonl.gz")) == 2000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


@settings(max_examples=200)
@given(
    st.sampled_from(list(FILES.values())), st.integers(0, 80), st.binary(max_size=4), st.booleans()
)
def test_a_damaged_file_is_read_or_refused(tmp_path, data, place, noise, cut):
    (tmp_path / "c.jsonl").write_bytes(data[:place] + noise + (b"" if cut else data[place + 1 :]))
    try:
        found = fed(tmp_path / "c.jsonl")
    except qexport.InputError as error:
        found = [str(error)] if "c.jsonl" in str(error) else []
    assert 1 <= len(found) <= 3
