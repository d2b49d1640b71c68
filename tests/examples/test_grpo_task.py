"""The examples' prompts and rewards: the built-in ones, and a user's."""

import json
import sys

import pyarrow.parquet
import pytest
import transformers

import qexport
from tests.support.examples import lines, train
from tests.support.models import smollm_folder

LAST_NUMBER = "examples/rl/rewards.py:last_number"
ROWS = [{"prompt": f"What is {n} + 1?", "answer": n + 1} for n in range(20)]


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(smollm_folder())


@pytest.fixture
def make(monkeypatch, tokenizer):
    from rl import cli, task

    monkeypatch.setattr(task.AutoTokenizer, "from_pretrained", lambda name: tokenizer)  # it is slow
    monkeypatch.setattr(sys, "path", list(sys.path))
    return lambda *flags: task.Task(
        cli.parser("").parse_args(map(str, ["--model", smollm_folder(), "--prompts=2", *flags]))
    )


@pytest.fixture
def own(make, tmp_path, request):
    def task(rows, *flags, reward=None):
        text = rows if isinstance(rows, str) else "".join(json.dumps(it) + "\n" for it in rows)
        (tmp_path / "rows.jsonl").write_text(text)
        (tmp_path / "mine.py").write_text(reward or "")
        named = f"{tmp_path}/mine.py:f" if reward else request.config.rootpath / LAST_NUMBER
        return make("--data", tmp_path / "rows.jsonl", "--reward", named, *flags)

    return task


@pytest.mark.parametrize(
    ("text", "finished", "expected"),
    [
        ("The cats sat by the River.", True, 1),
        ("The cat sat by the river.", False, 0.5),
        ("The cat sat by the lake.", True, 0.5),
        ("The cattle sat by the driver.", True, 0),
        ("Cat, river.", True, 0.5),
        ("Cat river cat river cat river.", True, 0.5),
        ("The cat sat down. The river ran.", True, 0.5),
        ('Write a short sentence with the words "cat" and "river".', True, 0.5),
        ("", True, 0),
    ],
)
def test_the_built_in_reward(text, finished, expected):
    from rl import sentences

    assert sentences.reward(text, ["cat", "river"], finished) == expected


def test_no_held_out_noun_is_trained_on_and_no_constant_answer_wins(make):
    from rl import sentences

    task = make()
    trained, held_out = (
        [word for problem in part for word in problem.row["words"]]
        for part in (task.train, task.held_out)
    )
    assert not set(trained) & set(held_out)
    best = " ".join(sorted(set(trained), key=trained.count)[-22:]).capitalize() + "."  # 24 tokens
    rewards = [sentences.reward(best, it.row["words"], True) for it in task.train]
    assert sum(rewards) / len(rewards) < 0.3


def test_the_reward_gets_plain_text_and_the_columns_that_it_names(own, tokenizer):
    reward = "def f(text, answer, finished): return (text == str(answer)) + 2 * finished"
    task = own(ROWS, "--max-tokens=3", reward=reward)
    problem = next(it for it in task.train if it.row["answer"] > 9)
    right = tokenizer(f"{problem.row['answer']}<|im_end|>").input_ids
    assert task.reward(problem, right, True) == 3
    assert task.reward(problem, [right[0]] * 3, False) == 0

    task = own(ROWS, reward="def f(text, **row): return len(row)")
    assert task.reward(problem, right, True) == 3


def test_a_run_shows_its_reward_function_no_end_token(model, tmp_path):
    (tmp_path / "mine.py").write_text("def f(text, finished): return finished and '<|' not in text")
    rows = train("grpo.py", model, tmp_path, f"--reward={tmp_path}/mine.py:f", steps=1)
    assert rows[0]["reward"] > 0.5
    assert 1 < rows[0]["completion_tokens"] < 3
    assert len(lines(tmp_path / "held_out_before.jsonl")) == 4


def test_prompts_go_through_the_chat_template(own, tokenizer):
    chat = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    for prompt in ("Hi", chat):
        task = own([*ROWS, {"prompt": prompt, "answer": 0}])
        assert expected in [it.tokens for it in (*task.train, *task.held_out)]
    task = own(ROWS, "--no-chat-template")
    assert task.train[0].tokens == tokenizer(task.train[0].row["prompt"]).input_ids


def test_an_epoch_has_each_prompt_once_and_no_held_out_one(own):
    task = own(ROWS)
    epochs = [
        [it.row["answer"] for step in steps for it in task.problems(step)]
        for steps in (range(9), range(9, 18))
    ]
    held_out = [it.row["answer"] for it in task.held_out]
    assert sorted(epochs[0] + held_out) == sorted(epochs[1] + held_out) == [*range(1, 21)]
    assert epochs[0] != epochs[1]

    task = own(ROWS * 3)
    assert not {it.row["answer"] for it in task.train} & {it.row["answer"] for it in task.held_out}


def test_a_parquet_file_of_verls(make, tmp_path):
    rows = [
        {"prompt": [{"role": "user", "content": f"{n}?"}], "reward_model": {"ground_truth": str(n)}}
        for n in range(600)
    ]
    for name, part in (("train", rows[2:]), ("test", rows[:2])):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(part), tmp_path / f"{name}.parquet")
    (tmp_path / "r.py").write_text("def f(_, reward_model): return int(*reward_model.values())")
    files = ("--data", tmp_path / "train.parquet", "--held-out", tmp_path / "test.parquet")
    task = make(*files, f"--reward={tmp_path}/r.py:f")
    assert [task.reward(it, [2], True) for it in (*task.held_out, *task.train)] == [*range(600)]


def test_the_most_rows(own, request, monkeypatch):
    from rl import data

    assert f"up to {data.MAX_ROWS:,} rows" in (request.config.rootpath / "docs/rl.md").read_text()
    monkeypatch.setattr(data, "MAX_ROWS", 19)  # a million take seconds
    task = own(ROWS[:19])
    assert len(task.train) + len(task.held_out) == 19
    with pytest.raises(qexport.InputError, match="more than 19 rows"):
        own(ROWS[:20])


def test_long_prompts_are_left_out_and_counted(own, capsys):
    task = own([*ROWS, {"prompt": "word " * 80, "answer": 0}], "--max-prompt-tokens=60")
    assert len(task.train + task.held_out) == 20
    assert "1 of 21 prompts are longer" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("rows", "reward", "message"),
    [
        ("", None, "has no rows"),
        ('{"prompt": "a", "answer": 1}\n{"prompt": "b', None, "line 2 is not JSON"),
        ([ROWS], None, "line 1: each line must be one whole object"),
        ([{"question": "a"}], None, r"\['question'\].*--prompt-column"),
        ([{"prompt": ""}], None, "'prompt' is empty"),
        ([{"prompt": [{"role": "User", "content": "5"}]}], None, "the role 'User' must be"),
        ([{"prompt": 5}], None, "must be a string or a list of messages"),
        ([{"prompt": [{"role": "assistant", "content": "5"}]}], None, "ends with an answer"),
        ([*ROWS, {"prompt": "a"}], None, "line 21: last_number takes 'answer'"),
        (ROWS[:2], None, "--prompts must be at most the 1"),
        (ROWS, "def g(text): pass", "has no function 'f'"),
        (ROWS, "def f(): pass", "must take the completion"),
        (ROWS, "def f(text): pass", "f gave None"),
        (ROWS, "def f(text): return float('nan')", "finite number"),
        (ROWS, "def f(text): return [1.0]", "finite number"),
    ],
)
def test_mistakes_name_their_place(own, rows, reward, message):
    def first_reward():
        task = own(rows, reward=reward)
        return task.reward(task.train[0], [2], True)

    with pytest.raises(qexport.InputError, match=message):
        first_reward()


@pytest.mark.parametrize(
    ("text", "answer", "expected"),
    [
        ("2 + 3 is 5.", 5, 1),
        ("It is $1,200.00", "600 * 2 = 1200\n#### 1,200", 1),
        ("5, or maybe 6", 5, 0),
        ("So -5", 5, 0),
        ("No idea", "None", 0),
    ],
)
def test_last_number(text, answer, expected):
    from rl import rewards

    assert rewards.last_number(text, answer) == expected
