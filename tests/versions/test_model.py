"""Random orders of operations and faults on a directory of versions, against a model of it."""

import collections
import dataclasses
import itertools
import os
import random
import re

import filelock
import pytest

import qexport
from qexport.versions import listing, pruning, stored
from qexport.wire import disk, replacing
from tests.support.deltas import Trainer, is_full, plan_of, same
from tests.support.file_faults import (
    before_file_operations,
    contents,
    cut_short,
    disk_full,
    loaded_carelessly,
    restore,
)
from tests.support.sweeps import slow

TEMPLATE, STEPS = "chat_template.jinja", 40
PLAN = plan_of([(name, (500,), "float32", at, "values") for at, name in enumerate("abc")])
FAULTS = [None] * 3 + ["kill"] * 2 + ["full disk", "other process", "other process"]


@dataclasses.dataclass(eq=False)
class Version:
    """All that the model knows of one."""

    number: int
    weights: dict
    template: bytes
    snapshot: bool = True
    damaged: bool = False


class Writer(qexport.VersionDirectory):
    def __init__(self, root, seed):
        super().__init__(root)
        self.trainer, self.template = Trainer(seed, PLAN), f"the template of {seed}".encode()
        self.base = None  # its last version, if a delta may follow that
        self.failed = False  # after which it need not

    def take_companions(self, files):
        super().take_companions({TEMPLATE: self.template})


class Run:
    """`versions` is the model: what the directory must hold, oldest first."""

    def __init__(self, folder, seed):
        self.folder, self.root, self.out = folder, folder / "versions", folder / "out"
        self.random, self.seen = random.Random(seed), collections.Counter()
        self.writers = [self.new_writer(), self.new_writer()]
        self.versions, self.ever, self.users_files = [], [], {}
        self.longest = {"send": 30, "prune": 40, "rebuild": 100}  # in file operations, so far
        self.open = []  # the sends of the current step that have not ended
        self.fault = None  # once it has struck in the current step

    def new_writer(self):
        return Writer(self.root, self.random.randrange(1 << 30))

    def chain(self, version):
        before = self.versions[: self.versions.index(version) + 1]
        return before[max(at for at, it in enumerate(before) if it.snapshot) :]

    def is_sound(self, version):
        return not any(it.damaged for it in self.chain(version))

    def on_disk(self):
        """Each version's folder and whether it is a snapshot, by the names alone."""
        names = sorted(os.listdir(self.root))  # of two, the snapshot comes last
        found = (re.fullmatch(r"\d{8}-v(\d+)\.(snapshot|delta)", name) for name in names)
        return {int(it[1]): (self.root / it[0], it[2] == "snapshot") for it in found if it}

    # The operations, each with what it does to the model.

    def send(self, writer):
        delta, trainer = self.random.random() < 0.85, writer.trainer.step(0.01)
        version = Version(len(self.ever) + 1, trainer.weights(), writer.template)
        self.ever.append(version)
        base, failed, writer.failed = writer.base, writer.failed, True
        follows = bool(delta and self.versions and base is self.versions[-1])
        must_be_delta = follows and not failed and self.is_sound(base)
        self.open.append((version, base))
        report = trainer.send(writer, delta=delta, version=version.number, bucket_size=4200)
        if self.fault is None:
            assert not (must_be_delta and is_full(report))
        if self.fault != "kill":
            writer.base, writer.failed = version if delta else None, False
            self.add(version, base, snapshot=not delta or is_full(report))

    def add(self, version, base, snapshot):
        if (version, base) in self.open:
            self.open.remove((version, base))
            if not snapshot:
                assert base is self.versions[-1]
                assert not self.chain(base)[0].damaged
                self.seen["delta"] += 1
            version.snapshot = snapshot
            self.versions.append(version)

    def add_if_published(self):
        """Part of the way through a send, its version may be there or not."""
        found = self.on_disk()
        for version, base in list(self.open):
            if version.number in found:
                self.add(version, base, found[version.number][1])

    def prune(self, keep):
        before = list(self.versions)
        damaged = [it for it in before if not self.is_sound(it)]
        deleted = qexport.prune_versions(self.root, keep)
        if self.fault != "kill":
            now = self.versions
            assert deleted in ([it.number for it in each[:-keep]] for each in (before, now))
            self.versions = [it for it in now if it.number not in deleted]
            if deleted:
                assert self.versions[0] not in damaged
                self.versions[0].snapshot = True
                self.seen["pruned"] += 1

    def rebuild(self, version, out):
        number = version and version.number
        found = qexport.rebuild_version(self.root, out, number, shard_size=4200)
        assert found == number or number is None
        if self.fault is None:
            assert found == (version or self.versions[-1]).number
        if self.fault != "kill" and not (self.fault and out == self.out):
            assert self.served(out) is self.ever[found - 1]
            self.seen["rebuilt"] += 1

    def served(self, out):
        """The version that an engine would load, which is never a mix."""
        if (weights := loaded_carelessly(out)) is None:
            return None
        whole = [it for it in self.ever if same(it.weights, weights)]
        assert whole
        assert (out / TEMPLATE).is_file()
        assert (out / TEMPLATE).read_bytes() == whole[0].template
        return whole[0]

    def choose(self, writer):
        """An operation, whether it must succeed if nothing strikes, and what it may delete."""
        kind = self.random.choice(["send"] * 4 + ["prune", "prune", "rebuild", "follow"])
        if kind == "send" or not self.versions:
            return "send", lambda: self.send(writer), True, []
        if kind == "prune":
            keep = self.random.randint(1, 3)
            sound = len(self.versions) <= keep or self.is_sound(self.versions[-keep])
            return kind, lambda: self.prune(keep), sound, self.versions[:-keep]
        version = self.random.choice(self.versions) if kind == "rebuild" else None
        sound = self.is_sound(version or self.versions[-1])
        return "rebuild", lambda: self.rebuild(version, self.out), sound, []

    def step(self):
        rng, self.fault, self.open = self.random, None, []
        if self.versions and rng.random() < 0.2:
            rng.choice([self.cut_a_file, self.add_a_file, self.add_a_file])()
        which = int(rng.random() < 0.1)
        kind, operation, must_succeed, may_go = self.choose(self.writers[which])
        fault, left, killed = (
            rng.choice(FAULTS),
            rng.randrange(self.longest[kind]),
            [],
        )
        self.sound_at_start = [it for it in self.versions if self.is_sound(it)]
        was_served, wrong, operations = self.served(self.out), [], itertools.count(1)

        def act(takes_room):
            nonlocal left, may_go
            left -= 1
            self.longest[kind] = max(self.longest[kind], next(operations))
            if takes_room and kind == "rebuild" and (self.out / "qexport/saving.json").exists():
                self.served(self.out)  # an engine may start at any time
            if left < 0 and fault == "full disk" and takes_room:
                self.fault = fault
                raise disk_full()
            if left == -1 and fault == "kill":
                self.fault = fault
                killed.append(contents(self.folder))
            if left == -1 and fault == "other process":
                self.fault = fault
                self.add_if_published()
                _, other, _, more = self.choose(self.writers[1 - which])
                may_go = self.versions[:-1] if more or kind == "prune" else may_go
                try:
                    other()
                except qexport.QExportError:
                    self.seen["other refused"] += 1
                except AssertionError as error:  # a send would wrap it
                    wrong.append(error)

        try:
            with before_file_operations(act):
                operation()
        except qexport.QExportError:
            assert self.fault or not must_succeed
            self.seen["refused"] += 1
            if self.fault is None:
                assert self.served(self.out) is was_served
        assert not wrong
        self.seen[f"{self.fault} in {kind}"] += 1
        if killed:
            restore(self.folder, killed[0])
        if killed and kind == "send":
            self.writers[which] = self.new_writer()
            self.add_if_published()
        if self.fault:  # a prune may have done a part of its work
            found = self.on_disk()
            self.versions = [it for it in self.versions if it.number in found or it not in may_go]
            for version in self.versions:
                version.snapshot |= found.get(version.number, (None, False))[1]
        self.check()

    def cut_a_file(self):
        version = self.random.choice(self.versions)
        folder = self.on_disk()[version.number][0]
        names = ["data.bin", "manifest.json"] + [
            "plan.json",
            f"files/{TEMPLATE}",
        ] * version.snapshot
        if not version.damaged:
            cut_short(folder / self.random.choice(names))
            version.damaged = True

    def add_a_file(self):
        folders = [self.root, *(path for path, _ in self.on_disk().values())]
        folders += [self.out] * (self.out / "config.json").exists()
        name = f"notes-{len(self.users_files)}.txt"
        self.users_files[name] = os.urandom(8)
        (self.random.choice(folders) / name).write_bytes(self.users_files[name])

    def check(self):
        expected = [(it.number, it.snapshot) for it in self.versions]
        assert [(it.version, it.snapshot) for it in qexport.list_versions(self.root)] == expected
        assert self.writers[0].version == (expected[-1][0] if expected else None)
        assert not self.versions or self.versions[0].snapshot
        for version in self.sound_at_start:
            assert version not in self.versions or self.is_sound(version)
        self.served(self.out)
        found = {it.name: it.read_bytes() for it in self.folder.rglob("notes-*")}
        assert found == self.users_files

    def finish(self):
        """Every sound version is still there, and what the faults left behind is cleaned up."""
        self.fault = None
        for version in list(self.versions):
            if self.is_sound(version):
                self.rebuild(version, self.out)
        self.send(self.new_writer())
        self.sound_at_start = self.versions[-1:]
        self.prune(1)
        self.rebuild(None, self.out)
        self.check()
        assert not list(self.folder.rglob(".*-*")) + list(self.folder.glob(".*.partial"))


@pytest.fixture(autouse=True)
def nobody_waits(monkeypatch):
    """The other process runs inside the first one's operation, so it must not wait for that."""
    real = filelock.FileLock
    monkeypatch.setattr(filelock, "FileLock", lambda file, timeout, **more: real(file, 0, **more))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def drive(folder, seeds):
    seen = collections.Counter()
    for seed in seeds:
        run = Run(folder / str(seed), seed)
        for _ in range(STEPS):
            run.step()
        run.finish()
        seen += run.seen
    return seen


@pytest.mark.parametrize("seeds", [range(6), *slow(range(6, 100))], ids=["few", "many"])
def test_the_directory_follows_its_model(seeds, tmp_path):
    seen = drive(tmp_path, seeds)
    assert seen["delta"]
    assert seen["pruned"]
    assert seen["rebuilt"]
    for kind in ("send", "prune", "rebuild"):
        assert all(seen[f"{fault} in {kind}"] for fault in FAULTS), seen


def unchecked(entry, name, manifest):
    return (entry.path / name).read_bytes()


def listed_once(self):
    if not self._entries:
        self._entries, self.hidden = stored.scan_all(self._root, ())
    return self._entries


def delete_first(host_copy, delta, files, write=pruning._write_snapshot):
    for entry in stored.scan(delta.path.parent):
        if entry.number < delta.number:
            pruning._move_out_users_files(entry)
            disk.delete(entry.path)
    return write(host_copy, delta, files)


MUTANTS = {
    "a prune takes a user's files": (pruning, "_move_out_users_files", lambda entry: None),
    "a writer misses another's versions": (listing.CachedListing, "entries", listed_once),
    "a snapshot's files have no hashes": (stored.StoredVersion, "_read", unchecked),
    "a prune deletes before it writes": (pruning, "_write_snapshot", delete_first),
    "a half-replaced export loads": (replacing._Replacement, "_close", lambda *_: None),
    "drafts are never swept": (disk, "sweep", lambda *_: None),
}


@pytest.mark.parametrize("mutant", [*list(MUTANTS)[:2], *slow(*list(MUTANTS)[2:])])
def test_the_model_catches_a_mutant(mutant, tmp_path, monkeypatch):
    monkeypatch.setattr(*MUTANTS[mutant])
    with pytest.raises(AssertionError):
        drive(tmp_path, range(60))
