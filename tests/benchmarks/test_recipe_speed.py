"""The benchmark runs. Nothing is timed."""

from benchmarks import recipe_speed
from tests.benchmarks.test_export_speed import narrow_experts


def test_every_cell_has_a_figure(monkeypatch, capsys):
    monkeypatch.setattr(recipe_speed, "SHAPES", {"narrow": lambda it: narrow_experts(1, it)})
    recipe_speed.main(["--recipes", "fp8", "--repeats", "1"])
    *_, row = capsys.readouterr().out.splitlines()
    shape, recipe, *figures = row.strip("| ").split(" | ")
    assert (shape, recipe, len(figures)) == ("narrow", "fp8", 5)
    assert float(figures[-1]) > 0
