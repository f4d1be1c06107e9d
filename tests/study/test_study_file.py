import pytest

import prunelab

STUDY = """\
models = ["mlp:16"]
data = ["digits"]
budgets = [
    "flops=50%",
    "weights=10%",
]
seeds = [0, 1]
steps = 5

[training]
lr = 0.01

[[methods]]
name = "magnitude"

[[methods]]
name = "percentile"
grid = { timing = ["step", "end"] }
"""


def test_a_dry_run_lists_each_method_under_the_budgets_that_it_takes_and_writes_nothing(cli, tmp_path):
    (tmp_path / "s.toml").write_bytes(b"\xef\xbb\xbf" + STUDY.replace("\n", "\r\n").encode())
    found = cli.json("study", "run", tmp_path / "s.toml", "--out", tmp_path / "out", "--dry-run")
    rows = [("unpruned", ""), ("control", ""), ("magnitude", "flops=50%")]
    rows += [("percentile timing=step", "weights=10%"), ("percentile timing=end", "weights=10%")]
    assert [(c["seed"], c["label"], c["budget"]) for c in found["cells"]] == [(s, *r) for s in (0, 1) for r in rows]
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("seeds =", "seed =", "line 7 (seed): Unknown key 'seed'. Did you mean 'seeds'?"),
        ("models =", "Models =", "line 1 (Models): Unknown key 'Models'. Did you mean 'models'?"),
        (
            "lr =",
            "weigth_decay =",
            "line 11 (training.weigth_decay): Unknown key 'weigth_decay'. Did you mean 'weight_",
        ),
        (
            '"magnitude"',
            '"magnitdue"',
            "line 14 (methods[1].name): Unknown method 'magnitdue'. Did you mean 'magnitude'",
        ),
        ("timing =", "timming =", "line 18 (methods[2].grid.timming): Unknown percentile option 'timming'. Did you"),
        ('"end"', '"never"', "line 16 (methods[2]): Bad percentile option timing='never'"),
        ('"weights=10%"', '"weigths=10%"', "line 5 (budgets[2]): Unknown kind of budget 'weigths'. Did you mean"),
        ('"weights=10%"', '"params=10%"', "line 16 (methods[2]): percentile takes budgets in weights, not in flops"),
        ("steps = 5", 'compute = "publishd"', "line 8 (compute): Unknown value 'publishd'. Did you mean 'published'?"),
        ("steps = 5", "lr = 5", "line 8 (lr): lr belongs in the table training."),
        (
            "steps = 5",
            'robustness = ["fgsm", "cifar-c=gone"]',
            "line 8 (robustness[2]): Cannot find the benchmark gone",
        ),
        ("steps = 5", 'robustness = "cifar-c=."', "line 8 (robustness): /"),
        ("steps = 5", "steps = = 5", "(at line 8, column 9)"),
        ("[0, 1]", "3", "line 7 (seeds): List them, as in [0, 1, 2]."),
        ("[0, 1]", "[1, 1]", "listed twice"),
        ("[0, 1]", str(list(range(40_000))), "the limit is 100,000"),
        ('"magnitude"', '"magnitude"\nepochs = 9', "line 13 (methods[1]): Every method gets the study's steps"),
        ('"magnitude"', '"magnitude"\n[[methods]]\nname = "magnitude"', "Two rows would be called magnitude"),
        ('"mlp:16"', '"resnet21"', "line 1 (models[1]): Unknown model 'resnet21'. Did you mean"),
        ('"mlp:16"', '"evil.py:net"', "add --trust-code"),
        ('"mlp:16"', '{ name = "mlp:16", wieghts = "w" }', "(models[1].wieghts): Unknown key 'wieghts'. Did you mean"),
        ('"digits"', '"digit"', "line 2 (data[1]): Cannot find the data digit"),
        ("[training]", "[profiles.a]\n[profiles.b]\nstepz = 1\n[training]", "line 12 (profiles.b.stepz): Unknown key"),
    ],
    ids=lambda text: text[:24],
)
def test_a_mistake_is_refused_with_its_place_before_anything_runs(cli, tmp_path, old, new, message):
    (tmp_path / "s.toml").write_text(STUDY.replace(old, new))
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'out')!r}, 'w')")
    assert message in cli.refusal("study", "run", tmp_path / "s.toml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_recipes_are_listed_and_a_shown_one_can_be_run_as_a_file(cli, tmp_path):
    listed = {each["name"]: each["profiles"] for each in cli.json("study", "list")["recipes"]}
    assert listed == {name: ["laptop", "paper"] for name in ("consensus", "intrusion", "percentile")}
    (tmp_path / "mine.toml").write_text(cli("study", "show", "percentile").stdout)
    mine, recipe = (prunelab.run_study(s, data="digits", dry_run=True) for s in (tmp_path / "mine.toml", "percentile"))
    assert mine.index.cells == recipe.index.cells
    assert "Did you mean 'percentile'" in cli.refusal("study", "show", "percentil")
    assert "Did you mean 'laptop'" in cli.refusal("study", "run", "percentile", "--profile", "labtop", "--dry-run")
