"""Saving to a folder that exists: whose files are replaced, and what a failure leaves."""

import json
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import peft
import pytest
import torch
import transformers
import xxhash
from safetensors import SafetensorError

import qexport
from qexport.cli import main
from qexport.wire import checkpoint, disk
from tests.first_release import FILES
from tests.support import mounts
from tests.support.deltas import same
from tests.support.file_faults import (
    before_file_operations,
    contents,
    cut_short,
    disk_full,
    left_by_kills,
    loaded_carelessly,
    restore,
)
from tests.support.models import tiny

TEMPLATE, SHARD = "chat_template.jinja", 20_000
SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32}


class Model:
    """A model whose own folder has these files."""

    def __init__(self, folder, seed, files, **changes):
        self.model = tiny(seed=seed, **SIZES, **changes)
        self.model.config.name_or_path = str(folder)
        restore(folder, {".": None, **files})
        self.export, self.files = qexport.export_for_rollout(self.model), files
        self.weights = self.model.state_dict()

    def save(self, folder, shard_size=SHARD):
        return self.export.save(folder, shard_size=shard_size)

    def is_in(self, folder):
        template = (folder / TEMPLATE).read_bytes() if (folder / TEMPLATE).exists() else None
        config = json.loads((folder / "config.json").read_text())
        return (template, config) == (self.files.get(TEMPLATE), self.export.config) and same(
            loaded_carelessly(folder) or {}, self.weights
        )


@pytest.fixture(scope="module")
def a(tmp_path_factory):
    files = {"tokenizer.json": b'{"of": "a"}', TEMPLATE: b"the template of a"}
    return Model(tmp_path_factory.mktemp("a"), 0, files)


@pytest.fixture(scope="module")
def b(tmp_path_factory):
    files = {"tokenizer.json": b'{"of": "b"}'}
    return Model(tmp_path_factory.mktemp("b"), 1, files, rms_norm_eps=1e-3, eos_token_id=3)


@pytest.fixture(params=["with hashes", "first release"])
def out(request, a, tmp_path):
    """An export of `a`. The first release wrote the same files, but for one."""
    folder = a.save(tmp_path / "out")
    if request.param == "first release":
        (folder / "qexport/files.json").unlink()
    return folder


def set_aside(folder):
    return sorted(path.read_bytes() for path in folder.glob("qexport/replaced/*"))


@pytest.mark.parametrize("max_shard_size", ["1GB", "20kB", "40kB"])
@pytest.mark.parametrize("job", ["save", "rebuild", "command"])
def test_what_save_pretrained_wrote_over_an_export_is_left_alone(a, out, max_shard_size, job):
    a.model.save_pretrained(out, max_shard_size=max_shard_size)
    before, versions = contents(out), qexport.VersionDirectory(out.with_name("versions"))
    a.export.send(versions)
    if job == "command":
        assert main(["export", "./nowhere", str(out)]) == 1
    else:
        with pytest.raises(qexport.InputError, match=r"model\.safetensors.*Move that file away"):
            a.save(out) if job == "save" else qexport.rebuild_version(versions.path, out)
    assert contents(out) == before


def test_a_users_shard_under_another_number_stays(b, out):
    mine = out / "model-00007-of-00007.safetensors"
    mine.write_bytes(b"mine")
    assert b.is_in(b.save(out))
    assert mine.read_bytes() == b"mine"


def test_another_model_inherits_no_file(a, b, out, tmp_path):
    is_first_release = not (out / "qexport/files.json").exists()
    b.save(out, 1 << 20)
    assert (a.files[TEMPLATE] in set_aside(out)) == is_first_release  # it may be a user's
    shutil.rmtree(out / "qexport/replaced", ignore_errors=True)
    assert contents(out) == contents(b.save(tmp_path / "fresh", 1 << 20))


def test_permissions_and_the_users_files_stay_as_they_are(b, out):
    (out / "logs").mkdir()
    (out / "qexport/mine").write_text("mine")
    for path in out.rglob("*.*"):
        path.chmod(0o640)
    out.chmod(0o700)
    with open(out / "logs/run.log", "w", buffering=1) as log:
        log.write("before\n")
        b.save(out, 1 << 20)  # under another name
        log.write("after\n")
    assert (out / "logs/run.log").read_text() == "before\nafter\n"
    assert (out / "qexport/mine").read_text() == "mine"
    assert stat.S_IMODE(out.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in out.glob("*.*")} == {0o640}


def edit(path, **changes):
    path.write_text(text := json.dumps(json.loads(path.read_text()) | changes))
    return text


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_an_edit_outlasts_a_save_of_the_same_model_and_stops_anothers(name, a, b, tmp_path, caplog):
    edited = edit(a.save(tmp_path) / name, mine=True)
    for _ in range(2):
        a.save(tmp_path)
    assert (tmp_path / name).read_text() == edited
    assert f"{name} was edited" in caplog.text
    before = contents(tmp_path)
    with pytest.raises(qexport.InputError, match=f"{name} has changed since qexport wrote it"):
        b.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_config_that_would_misread_the_weights_is_not_kept(a, out):
    edited = edit(out / "config.json", quantization_config={"quant_method": "fp8"})
    if (out / "qexport/files.json").exists():
        with pytest.raises(qexport.InputError, match=r"config\.json has changed"):
            a.save(out)
    else:
        assert a.is_in(a.save(out))
        assert set_aside(out) == [edited.encode()]


def test_a_tokenizer_file_that_the_user_added_stays(a, out):
    (out / "special_tokens_map.json").write_text("{}")
    for _ in range(2):
        a.save(out)
    assert (out / "special_tokens_map.json").read_text() == "{}"
    assert not set_aside(out)


def test_a_users_file_under_a_name_that_the_export_needs_is_refused(a, b, tmp_path):
    (b.save(tmp_path) / TEMPLATE).write_text("mine")
    with pytest.raises(qexport.InputError, match="jinja was not written by qexport"):
        a.save(tmp_path)
    assert (tmp_path / TEMPLATE).read_text() == "mine"


@pytest.mark.parametrize("name", [it.name for it in (FILES / "exports").glob("*/")])
def test_what_the_first_release_saved_is_replaced(name, b, tmp_path):
    out = shutil.copytree(FILES / "exports" / name, tmp_path / "out")
    b.save(out)
    shutil.rmtree(out / "qexport/replaced")
    assert contents(out) == contents(b.save(tmp_path / "fresh"))


def test_every_file_has_a_hash_and_is_repaired_by_the_next_save(a, tmp_path, caplog, capsys):
    whole = contents(a.save(tmp_path))
    files = {name: it for name, it in whole.items() if it and name != "qexport/files.json"}
    hashes = {name: xxhash.xxh3_128_hexdigest(it) for name, it in files.items()}
    assert json.loads(whole["qexport/files.json"]) == {"format_version": 1, "files": hashes}
    for name in (*files, "qexport/files.json"):
        cut_short(tmp_path / name)
        assert main(["verify", str(tmp_path)]) == 1, name
        assert os.path.basename(name).removesuffix(".json") in "".join(capsys.readouterr())
        a.save(tmp_path)
        shutil.rmtree(tmp_path / "qexport/replaced", ignore_errors=True)
        assert contents(tmp_path) == whole, name


@pytest.mark.parametrize("name", ["model-00001-*", "*.index.json", "qexport/plan.json"])
def test_a_change_that_still_parses_is_refused_by_every_reader(name, a, tmp_path, capsys):
    (path,) = a.save(tmp_path / "out").glob(name)
    path.write_bytes(path.read_bytes()[:-1] + (b"} " if name.endswith("plan.json") else b" "))
    with pytest.raises(qexport.InputError, match=f"{path.name} does not have the hash"):
        qexport.LocalEngine(tmp_path / "out")
    assert main(["export", str(tmp_path / "out"), str(tmp_path / "other")]) == 1
    assert "does not have the hash" in capsys.readouterr().err
    (tmp_path / "out/qexport/files.json").unlink()
    qexport.LocalEngine(tmp_path / "out")


def test_a_reader_warns_of_an_edited_template(a, tmp_path, caplog):
    (a.save(tmp_path) / TEMPLATE).write_text("mine")
    qexport.LocalEngine(tmp_path)
    assert f"edited, damaged or missing: {TEMPLATE}" in caplog.text


@pytest.mark.parametrize(
    ("listing", "message"),
    [
        ('{"format_version": 2}', "format version 2"),
        ('{"format_version": 1, "files": {"../x": "' + "0" * 32 + '"}}', "malformed"),
        (" " * (17 << 20), "larger than 16 MiB"),
    ],
    ids=["newer", "outside", "huge"],
)
def test_hashes_that_cannot_be_followed_are_refused(listing, message, a, tmp_path):
    (a.save(tmp_path) / "qexport/files.json").write_text(listing)
    with pytest.raises(qexport.InputError, match=message):
        qexport.LocalEngine(tmp_path)


def by_qexport(folder):
    try:
        return dict(checkpoint.read_tensors(folder, checkpoint.read_plan(folder)))
    except qexport.InputError:
        return None


def by_transformers(folder):
    try:
        return transformers.LlamaForCausalLM.from_pretrained(folder).state_dict()
    except (OSError, SafetensorError):
        return None


def outside_drafts(states):
    """Without those that differ from the one before only in hidden files."""
    visible = [{n: it for n, it in state.items() if not n.startswith(".s")} for state in states]
    return [it for at, it in enumerate(states) if not at or visible[at] != visible[at - 1]]


@pytest.mark.parametrize("before", ["with hashes", "first release", "empty"])
def test_a_kill_at_any_point_leaves_no_mix_and_the_next_save_repairs(before, a, b, tmp_path):
    out, fresh = tmp_path / "out", contents(a.save(tmp_path / "fresh", 1 << 20))
    out.mkdir() if before == "empty" else a.save(out)
    if before == "first release":
        (out / "qexport/files.json").unlink()
    found = []
    for state in outside_drafts(left_by_kills(out, lambda: b.save(out))):
        restore(out, state)
        loaders = [loaded_carelessly, by_qexport, *[by_transformers] * (before == "with hashes")]
        loaded = [it for load in loaders if (it := load(out)) is not None]
        found.append(next(it for it in (a, b) if it.is_in(out)) if loaded else None)
        assert all(same(it, found[-1].weights) for it in loaded)
        a.save(out, 1 << 20)
        shutil.rmtree(out / "qexport/replaced", ignore_errors=True)
        assert contents(out) == fresh
    assert (found[0], found[-1]) == (None if before == "empty" else a, b)
    assert found.count(None) > 5


def test_a_kill_leaves_a_new_folder_whole_or_absent(a, tmp_path):
    for state in left_by_kills(tmp_path, lambda: a.save(tmp_path / "out")):
        restore(tmp_path, state)
        if "out" in state:
            assert a.is_in(tmp_path / "out")
        else:
            a.save(tmp_path / "out")
            assert os.listdir(tmp_path) == ["out"]


def adapter_export(rank, seed):
    config = peft.LoraConfig(r=rank, target_modules=["q_proj"], init_lora_weights=False)
    torch.manual_seed(seed)
    return qexport.export_for_rollout(peft.get_peft_model(tiny(**SIZES), config), adapter_only=True)


def test_an_adapter_is_never_a_mix_and_pefts_own_is_left_alone(tmp_path):
    old, new, pair = adapter_export(2, 0), adapter_export(4, 1), {}
    names = ("adapter_model.safetensors", "adapter_config.json")
    for export in (new, old):
        pair[export] = [(export.save(tmp_path) / name).read_bytes() for name in names]
    for state in outside_drafts(left_by_kills(tmp_path, lambda: new.save(tmp_path))):
        assert names[0] not in state or [state[name] for name in names] in pair.values()
        restore(tmp_path, state)
        assert same(by_qexport(old.save(tmp_path)), dict(old))
    peft.get_peft_model(tiny(**SIZES), peft.LoraConfig()).save_pretrained(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(qexport.InputError, match=r"adapter_model\.safetensors has changed"):
        old.save(tmp_path)
    assert contents(tmp_path) == before


def test_a_full_disk_at_any_point_says_what_is_left(a, b, tmp_path):
    before, outcomes = contents(a.save(tmp_path)), set()

    def fail_from(count):
        left = iter(range(count))

        def act(takes_room):
            if takes_room and next(left, None) is None:
                raise disk_full()

        return before_file_operations(act)

    for count in range(0, 1000, 3):
        try:
            with fail_from(count):
                b.save(tmp_path)
            break
        except qexport.InputError as error:
            is_as_before = "as it was" in str(error)
        outcomes.add(is_as_before)
        assert (contents(tmp_path) == before) == is_as_before
        assert a.is_in(a.save(tmp_path))
    assert b.is_in(tmp_path)
    assert outcomes == {True, False}


@pytest.mark.parametrize("exists", [False, True])
def test_a_second_save_waits_for_the_first(exists, a, b, tmp_path):
    out, inside, go_on = tmp_path / "out", threading.Event(), threading.Event()
    if exists:
        b.save(out)

    def held_up():
        yield from a.export.buckets(SHARD)
        inside.set()
        assert go_on.wait(60)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(checkpoint.write, out, a.export.plan, held_up(), a.files)
        assert inside.wait(60)
        with pytest.raises(qexport.InputError, match="still saving"):
            qexport.export_for_rollout(b.model, timeout=0.05).save(out)
        second = pool.submit(b.save, out)
        go_on.set()
        first.result(), second.result()
    assert b.is_in(out)
    assert os.listdir(tmp_path) == ["out"]


@pytest.mark.parametrize("kind", ["tmpfs", "bind"])
def test_saving_and_rebuilding_onto_a_mount_point_use_only_its_disk(kind, a, b, tmp_path):
    versions = qexport.VersionDirectory(tmp_path / "versions")
    b.export.send(versions)

    def work():
        parent = mounts.tmpfs(tmp_path / "parent", 4096)
        mounts.fill(parent)
        out = parent / "out"
        mounts.tmpfs(out, 1 << 20) if kind == "tmpfs" else mounts.bind(tmp_path / "volume", out)
        (out / "lost+found").mkdir()
        assert a.is_in(a.save(out))
        qexport.rebuild_version(versions.path, out)
        assert b.is_in(out)
        if kind == "tmpfs":
            mounts.fill(out, leaving=32768)
            before = contents(out)
            with pytest.raises(qexport.InputError, match=r"No space left.*as it was"):
                a.save(out)
            assert contents(out) == before

    mounts.with_own_mounts(work)


@pytest.mark.parametrize("alias", ["out", "./out/../out", "link"])
def test_the_command_does_not_replace_its_own_model(alias, a, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    before = contents(a.save("out"))
    os.symlink("out", "link")
    assert main(["export", "out", alias, "--recipe", "fp8_channel"]) == 1
    assert "is the model itself" in capsys.readouterr().err
    assert contents("out") == before


def test_a_link_to_the_folder_stays_a_link(a, b, tmp_path):
    (tmp_path / "latest").symlink_to(a.save(tmp_path / "out"))
    b.save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink()
    assert b.is_in(tmp_path / "out")


def test_a_folder_of_links_into_another_export_never_changes_that(a, b, tmp_path):
    before, out = contents(a.save(tmp_path / "first")), tmp_path / "out"
    out.mkdir()
    for path in (tmp_path / "first").iterdir():
        (out / path.name).symlink_to(path)
    with pytest.raises(qexport.InputError, match="qexport is a link"):
        b.save(out)
    (out / "qexport").unlink()
    shutil.copytree(tmp_path / "first/qexport", out / "qexport", copy_function=os.link)
    assert b.is_in(b.save(out))
    assert contents(tmp_path / "first") == before


def test_a_users_own_lock_for_the_folder_stays(a, tmp_path):
    (tmp_path / ".out.lock").write_text("mine")
    a.save(tmp_path / "out")
    assert (tmp_path / ".out.lock").read_text() == "mine"


def saved_in_place(folder):
    qexport.export_for_rollout(transformers.LlamaForCausalLM.from_pretrained(folder)).save(folder)


@pytest.mark.parametrize(
    ("name", "key"),
    [("config.json", "max_position_embeddings"), ("generation_config.json", "max_new_tokens")],
)
def test_a_model_is_saved_to_its_own_folder_with_an_edited_config(name, key, out):
    edit(out / name, **{key: 999})
    saved_in_place(out)
    assert json.loads((out / name).read_text())[key] == 999


def test_saving_a_model_to_its_own_folder_leaves_a_users_files_theirs(a, tmp_path):
    a.save(tmp_path)
    for name in (TEMPLATE, "tokenizer_notes.txt"):
        (tmp_path / name).write_text("mine")
    saved_in_place(tmp_path)
    a.save(tmp_path)
    assert (tmp_path / TEMPLATE).read_text() == "mine"
    assert (tmp_path / "tokenizer_notes.txt").read_text() == "mine"


def test_a_tilde_is_the_home_directory_in_every_path(a, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert a.save("~/out") == tmp_path / "out"
    for _ in range(2):
        a.export.send(qexport.VersionDirectory("~/versions"))
    assert qexport.prune_versions("~/versions", 1)
    assert (
        qexport.rebuild_version("~/versions", "~/out")
        == qexport.list_versions("~/versions")[0].version
    )
    assert sorted(os.listdir()) == ["out", "versions"]
    for call in (a.save, qexport.VersionDirectory, qexport.list_versions):
        with pytest.raises(qexport.InputError, match="no user's home"):
            call("~no-such-user/x")


def test_a_large_shard_is_hashed_once_and_its_hash_is_the_files(tmp_path, monkeypatch):
    export, hashed = qexport.export_for_rollout(tiny(vocab_size=8192)), []
    export.save(tmp_path, shard_size=1 << 20)
    real = disk.hash_of
    monkeypatch.setattr(disk, "hash_of", lambda it: (hashed.append(it), real(it))[1])
    export.save(tmp_path, shard_size=1 << 20)
    names = [it.name for it in hashed if isinstance(it, Path)]
    assert names.count("0") == 1
    assert sum(name.startswith("model-00001") for name in names) == 1  # the earlier one
    for name, expected in json.loads((tmp_path / "qexport/files.json").read_text())[
        "files"
    ].items():
        assert xxhash.xxh3_128_hexdigest((tmp_path / name).read_bytes()) == expected


def test_a_packed_export_with_a_changed_shard_is_not_dequantized(tmp_path):
    export = qexport.export_for_rollout(
        tiny(**SIZES), recipe="fp8_channel", layout="compressed-tensors"
    )
    (shard,) = export.save(tmp_path).glob("*.safetensors")
    qexport.load_dequantized(tmp_path)
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    with pytest.raises(qexport.InputError, match="does not have the hash"):
        qexport.load_dequantized(tmp_path)
