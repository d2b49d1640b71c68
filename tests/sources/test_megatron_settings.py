"""Each of Megatron's settings, moved off its default: the export is right, or it is refused."""

import contextlib
import dataclasses
import functools

import pytest
from megatron.core.transformer import MLATransformerConfig

import qexport
from qexport.compat import megatron_settings
from tests.support.megatron_families import (
    CONFIGS,
    SHARDINGS,
    SPARSE,
    config_of,
    model_of,
    plain_model,
)
from tests.support.megatron_moves import MOVES, each, if_it_runs
from tests.support.megatron_served import assert_serves, error, trained_logits
from tests.support.ranks import run_ranks
from tests.support.sweeps import slow

FIELDS = {field.name: field for field in dataclasses.fields(MLATransformerConfig)}


def test_every_setting_is_classified():
    assert [name for name in FIELDS if megatron_settings.kind_of(name) is None] == []


def test_a_setting_of_a_later_release_brings_a_warning(monkeypatch):
    def work():
        chunks = model_of("llama", attributes={"sparsify": True})
        monkeypatch.setattr(megatron_settings, "defaults", lambda: {"sparsify": False})
        with pytest.warns(UserWarning, match="does not know Megatron's sparsify"):
            qexport.export_for_rollout(chunks)

    run_ranks(1, work)


@pytest.mark.parametrize("sizes", [{}, *slow(*SHARDINGS[1:])], ids=str)
def test_a_setting_that_changes_the_logits_is_served_or_refused(sizes):
    unmoved = functools.cache(lambda family: trained_logits(model_of(family, **sizes)))

    def check(family, served, move):
        before = unmoved(family)
        chunks = model_of(family, **sizes, **move)
        assert error(trained_logits(chunks), before) > 1e-4
        with pytest.raises(qexport.QExportError, match=r"hf_config has|No engine can serve"):
            qexport.export_for_rollout(chunks, hf_config=config_of(family)[1])
        if served:
            assert_serves(chunks)
        else:
            with pytest.raises(qexport.UnsupportedError, match=r"Pass bridge=|No engine can serve"):
                qexport.export_for_rollout(chunks)

    moves = [it for it in MOVES if "ep" not in sizes or it[0] in SPARSE]
    run_ranks(2 if sizes else 1, lambda: each(moves, check), timeout=600)


def served_or_refused(family, move, sizes):
    """Whether it was served, and so rightly. `None` if it cannot be built or run here."""
    chunks = if_it_runs(lambda **it: [plain_model(family, **it, **move)[0].eval()], sizes)
    if chunks is None:
        return None
    for config in (config_of(family)[1], None):
        with contextlib.suppress(qexport.QExportError):
            return bool(assert_serves(chunks, hf_config=config))
    return False


@pytest.mark.slow
@pytest.mark.parametrize("sizes", SHARDINGS, ids=str)
@pytest.mark.parametrize("family", CONFIGS)
def test_no_setting_is_served_wrongly_in_any_family(family, sizes):
    if "ep" in sizes and family not in SPARSE:
        pytest.skip("it has no experts")

    def work():
        ran = []
        each(
            [(it[2],) for it in MOVES], lambda it: ran.append(served_or_refused(family, it, sizes))
        )
        return ran.count(True), ran.count(False)

    served, refused = run_ranks(2 if sizes else 1, work)[0]
    assert served > 10
    assert refused > 5


def test_a_window_counts_beyond_the_trainers_nominal_length():
    def work():
        short = {"arguments": {"max_sequence_length": 8}}
        for trainer, config in (("llama", "mistral"), ("mistral", "llama")):
            chunks = plain_model(trainer, **short)
            with pytest.raises(qexport.InputError, match="window_size"):
                qexport.export_for_rollout(chunks, hf_config=config_of(config)[1])

    run_ranks(1, work)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_the_switches_that_are_said_to_change_no_output_change_none(family):
    precision = ("fp16", "bf16", "enable_autocast")
    switches = {
        name: not field.default
        for name, field in FIELDS.items()
        if isinstance(field.default, bool) and name not in precision
        if megatron_settings.kind_of(name) == "without effect"
    }

    def work():
        before, changed, ran = trained_logits(model_of(family)), [], 0
        for name, value in switches.items():
            try:
                after = trained_logits(model_of(family, **{name: value}))
            except Exception:  # it needs a GPU, or another setting
                continue
            ran += 1
            changed += [name] * (not error(after, before) < 1e-5)
        return changed, ran

    changed, ran = run_ranks(1, work)[0]
    assert changed == []
    assert ran > len(switches) / 2
