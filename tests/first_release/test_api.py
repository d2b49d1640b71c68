"""Every name, argument and flag of the first release is still taken."""

import functools
import importlib.metadata
import inspect

import pytest
import torch
import typer

import qexport
import qexport.integrations.trl
from qexport.cli.commands import app
from tests.first_release import lines
from tests.support.exports import Recorder
from tests.support.models import tiny

BY_NAME = ("KEYWORD_ONLY", "VAR_KEYWORD")


@pytest.mark.parametrize(("name", "parameters"), lines("api.jsonl"), ids=lambda it: str(it)[:40])
def test_a_call_keeps_its_parameters_and_their_defaults(name, parameters):
    found = functools.reduce(getattr, name.split("."), qexport)
    if parameters is None:
        assert found is not None
        return
    now = {
        it.name: [it.name, it.kind.name, None if it.default is it.empty else repr(it.default)]
        for it in inspect.signature(found).parameters.values()
    }
    positional = [each for each in parameters if each[1] not in BY_NAME]
    assert list(now.values())[: len(positional)] == positional
    assert [now.pop(each[0], None) for each in parameters] == parameters
    assert [added for added, _, default in now.values() if default is None] == []


@pytest.mark.parametrize(("command", "flags"), lines("flags.jsonl"), ids=lambda it: str(it)[:10])
def test_a_command_keeps_its_flags(command, flags):
    parameters = typer.main.get_command(app).commands[command].params
    now = {it.name: [*it.opts, *it.secondary_opts] for it in parameters}
    assert {name: now.get(name) for name in flags} == flags


def test_an_installed_entry_point_still_leads_to_the_plugin():
    point = importlib.metadata.EntryPoint("qexport", "qexport.engines.vllm:register", "")
    assert callable(point.load())


def test_a_subclass_that_overrides_a_senders_methods_still_works(tmp_path):
    class Logged(qexport.VersionDirectory):
        def begin(self, plan, version):
            calls.append("begin")
            return super().begin(plan, version)

        def send(self, bucket):
            calls.append("send")
            return super().send(bucket)

        def commit(self):
            calls.append("commit")
            return super().commit()

    calls, export, directory = [], qexport.export_for_rollout(tiny()), Logged(tmp_path)
    for delta in (False, True, True):
        export.send(directory, delta=delta)
    assert calls == ["begin", "send", "commit", "send"]  # as in the first release
    assert [it.snapshot for it in qexport.list_versions(tmp_path)] == [True, True, False]


def test_a_senders_options_are_still_used():
    sender, got = Recorder(), {}
    sender.version, sender.device = 4, "cpu"
    sender.limit_waits = lambda seconds: got.update(seconds=seconds)
    sender.take_companions = lambda files: got.update(files=list(files))

    def allocate(nbytes):
        got.update(allocated=True)
        return torch.empty(nbytes, dtype=torch.uint8)

    sender.begin = lambda plan, version: setattr(sender, "allocate", allocate)
    assert qexport.export_for_rollout(tiny()).send(sender, timeout=9).version == 5
    assert got == {"seconds": 9, "files": ["generation_config.json"], "allocated": True}
