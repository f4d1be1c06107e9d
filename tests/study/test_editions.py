"""A study does not average a method's results across a release that changed them."""

from dataclasses import replace

import pytest

import prunelab
from prunelab.methods import METHODS

STUDY = {"models": "mlp:8", "data": "digits", "budgets": "flops=70%", "steps": 0, "baseline": {"steps": 5}}


def test_a_changed_method_keeps_its_cells_and_gets_no_more(tmp_path, monkeypatch):
    def run(methods, seeds):
        return prunelab.run_study(STUDY | {"methods": methods, "seeds": seeds}, tmp_path / "study", workers=0)

    run(["magnitude"], [0])
    monkeypatch.setitem(METHODS, "magnitude", replace(METHODS["magnitude"], edition=2))
    index = (tmp_path / "study/study.json").read_bytes()
    with pytest.raises(prunelab.PrunelabError, match=r"cells of magnitude .* from a release"):
        run(["magnitude"], [0, 1])
    assert (tmp_path / "study/study.json").read_bytes() == index
    assert run(["magnitude"], [0]).ran == 0
    assert run(["magnitude", "thinet"], [0]).to_dict()["counts"] == {"done": 3}
