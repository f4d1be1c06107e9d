import csv
import io
import os
import shutil
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

import prunelab
from prunelab.report.figures import Charts
from prunelab.report.tables import Column, Table
from prunelab.study.results import StudyFolder
from prunelab.study.rows import Estimate
from tests.packets import packet_lines, write_lines
from tests.studies import random_inputs

NAMES = ["=cmd|' /C calc'!A0", "<script>document.title='run'</script>", r"_a & b$x^{2}$ 50% \end", "[x](y) *b* `c`"]
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def stored(results, path):
    folder = StudyFolder(path)
    folder.write_index(results.index)
    for key, record in results.records.items():
        folder.write_cell(key, record, {})
    return path


def read_table(path):
    return list(csv.DictReader(io.StringIO(path.read_text(encoding="utf-8"))))


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    curves = {name: {0.5: [-i, -i - 0.1, -i + 0.2], 0.2: [-5, -6, -7 - i]} for i, name in enumerate(NAMES)}
    return prunelab.write_report(
        stored(random_inputs(curves, setting=NAMES[1] + "\0"), tmp_path_factory.mktemp("report"))
    )


@pytest.mark.slow
def test_the_page_works_offline_in_chromium_and_names_stay_text(awkward, tmp_path):
    browser = os.environ.get("PRUNELAB_CHROMIUM") or shutil.which("chromium")
    if browser is None:
        pytest.skip("needs chromium on the PATH, or PRUNELAB_CHROMIUM")
    alone = shutil.copy(awkward.path, tmp_path)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser, args=QUIET).new_page(offline=True)
        requests, errors = [], []
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(f"file://{alone}")
        assert ([url for url in requests if not url.startswith("data:")], errors) == ([f"file://{alone}"], [])
        assert (page.title(), page.locator("script").count()) == ("Made up", 0)
        answer = page.locator(".answer").first
        assert f"{NAMES[0]} at budget 0 has 50.0% fewer FLOPs" in answer.inner_text()
        assert answer.bounding_box()["y"] < 150
        assert set(page.locator("#results td:first-child").all_inner_texts()) == {"unpruned", *NAMES}
        assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True] * 3
        assert not page.locator("#f1").is_visible()
        page.get_by_text("Parameters, F1 and time").click()
        assert page.locator("#f1").is_visible()
        page.set_viewport_size({"width": 400, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_names_stay_text_in_the_files(awkward):
    folder = awkward.path.parent
    assert [row["Method"] for row in read_table(folder / "tables/results.csv")[1::2]] == [f"'{NAMES[0]}", *NAMES[1:]]
    tokens = MarkdownIt("gfm-like", {"linkify": False}).parse(
        (folder / "tables/results.md").read_text(encoding="utf-8")
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    assert set(NAMES) <= {"".join(child.content for child in children) for children in cells}
    texts = {each.text for each in ElementTree.parse(folder / "figures/accuracy-by-flops.svg").findall(".//{*}text")}
    assert set(NAMES) <= texts


def test_a_tables_forms():
    rows = [[NAMES[2], Estimate(-1 / 3, 0.1, 0.25, 3)], ["[1]", None]]
    table = Table("t", "", [Column("Name"), Column("Δ", "+.2f")], rows)
    assert list(csv.reader(io.StringIO(table.csv())))[:2] == [
        ["Name", "Δ", "Δ margin"],
        [NAMES[2], str(-1 / 3), "0.25"],
    ]
    assert table.latex().splitlines()[2:6] == [
        r"Name & $\Delta$ \\",
        r"\hline",
        r"\_a \& b\$x\textasciicircum{}\{2\}\$ 50\% \textbackslash{}end & -0.33 $\pm$ 0.25 \\",
        r"{[}1] &  \\",
    ]


@pytest.mark.slow
def test_the_papers_interval_is_an_option_and_only_stale_files_of_the_report_go(cli, tmp_path):
    stored(random_inputs({"a": {0.5: [-1, -2, -3]}, "b": {0.5: [0, 0, 0]}}), tmp_path)
    margins = []
    for flags in ([], ["--interval", "normal"]):
        cli.json("report", tmp_path, *flags)
        margins.append(float(read_table(tmp_path / "tables/results.csv")[1]["Δ accuracy margin"]))
    assert margins == pytest.approx([4.3027 / 3**0.5, 1.96 / 3**0.5], rel=1e-4)
    (tmp_path / "tables/mine.csv").touch()
    assert (tmp_path / "tables/best-by-flops.csv").exists()
    cli.json("report", stored(random_inputs({"a": {0.5: [-1]}}), tmp_path))
    assert [(tmp_path / f"tables/{name}.csv").exists() for name in ("mine", "best-by-flops")] == [True, False]


@pytest.mark.slow
def test_an_artifacts_report_has_what_went_and_its_robustness(cli, digits_resnet, tmp_path):
    result = prunelab.prune(digits_resnet, "digits", method="first-blocks", keep="flops=80%", robustness="fgsm")
    cli.json("report", result.save(tmp_path / "a"))
    assert read_table(tmp_path / "a/tables/blocks.csv")[0]["Blocks"] == "layer1.1, layer1.2"
    assert float(read_table(tmp_path / "a/tables/robustness.csv")[1]["fgsm"]) == result.delta_robustness_pp["fgsm"]
    assert prunelab.load(tmp_path / "a").classes == list("0123456789")
    assert cli.json("report", digits_resnet, "--out", tmp_path / "trained")["answers"] == []
    assert "neither a study's folder nor an artifact" in cli.refusal("report", tmp_path)


@pytest.mark.slow
def test_a_report_does_not_call_a_pruned_model_unpruned(digits_resnet, tmp_path):
    once = prunelab.prune(digits_resnet, "digits", method="first-blocks", keep="flops=90%")
    twice = prunelab.prune(once.artifact, "digits", method="first-blocks", keep="flops=90%", limit=50)
    assert "against the pruned model that was given" in prunelab.write_report(twice.save(tmp_path / "a")).answers[0]


@pytest.mark.slow
def test_a_weight_methods_report_has_the_course_of_its_training_and_its_classes(tmp_path):
    table = write_lines(tmp_path / "t.csv", packet_lines({"Benign": 60, "@SUM(1)": 60}))
    result = prunelab.prune(
        "mlp:8", table, method="percentile", keep="weights=20%", epochs=60, options={"timing": "step"}
    )
    names = {file.name for file in prunelab.write_report(result.save(tmp_path / "a")).files}
    assert {"grid.svg", "gap.svg", "stability.svg", "recovered.svg"} <= names
    row = read_table(tmp_path / "a/tables/grid.csv")[1]
    assert float(row["Recovered in all"]) == sum(event["recovered"] for event in result.details["events"])
    assert [row["Class"] for row in read_table(tmp_path / "a/tables/classes.csv")] == ["'@SUM(1)", "Benign"]


def test_runs_at_one_budget_are_drawn_at_that_size_and_not_by_its_last_digits():
    series = {name: [(size, Estimate.of([1.0], "t"))] for name, size in [("a", 40.0), ("b", 40.0016)]}
    svg = Charts(list(series)).curves("c", "", {"": series}, "x", "y").svg
    assert {"38", "40", "42"} <= {each.text for each in ElementTree.fromstring(svg).iter()}
