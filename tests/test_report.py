import csv
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import toys
from audits import baylime, explain, numbered, results
from PIL import Image

import baylime_torch as bl
from baylime_torch.batch import report

HOSTILE = "=1+1<img src=x onerror=alert(1)><!--<script>'\" #%41"


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Open a folder's report offline. Afterwards, check that nothing went wrong or popped up."""
    page, troubles = browser.new_context(offline=True).new_page(), []
    page.set_default_timeout(300_000)
    for event in ("pageerror", "dialog"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda r: r.url.startswith("file:") or troubles.append(r))

    def open_report(folder):
        page.goto(report.write_report(folder).page.absolute().as_uri())
        return page

    yield open_report
    page.context.close()
    assert not troubles


def table(path="out/report/summary.csv"):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def save_planted(count):
    """Save explanations with known, shuffled scores. Return (name, label, scores…) for each."""
    base, rng, planted = toys.quick(toys.red_classifier(), prior=None), np.random.default_rng(0), []
    scores = np.stack([rng.permutation(count) + shift for shift in (0.2, 0.5, 0.8)], 1) / count
    for at, (confidence, fit, certainty) in enumerate(scores.tolist()):
        scale = (1 - certainty) * base.weights.norm() / base.std.norm()
        posterior = replace(base.posterior, r2=fit, covariance=base.covariance * scale**2)
        name, label = f"{at:03}.jpg", "abc"[at % 3]
        changes = {"label": label, "prediction": confidence, "posterior": posterior}
        replace(base, target=at % 3, **changes).save(f"out/{name}.baylime")
        planted.append((name, label, confidence, fit, certainty))
    return planted


def test_the_summary_has_each_result_and_failure():
    names = numbered(3)
    Path("photos/bad.jpg").write_text("broken")
    explain("photos")
    Path(f"out/{names[2]}.baylime").write_text("broken too")
    assert "2 explained, 2 failed" in baylime("report", "out").stdout
    rows = {row["name"]: row for row in table()}
    assert "not an image" in rows["photos/bad.jpg"]["error"]
    assert "damaged" in rows[names[2]]["error"]
    for cell, name in enumerate(names[:2]):
        row = rows[name]
        saved = bl.load(Path("out", row["file"]))
        assert (row["class"], row["top_segment"], row["error"]) == ("red", str(cell), "")
        numbers = [float(row[column]) for column in ("confidence", "fit", "top_weight")]
        assert numbers == pytest.approx([saved.prediction, saved.r2, saved.top(1)[0].weight], 1e-5)
        assert int(row["seed"]) == saved.settings.seed


def test_only_new_pictures_are_drawn_and_old_ones_go(monkeypatch):
    changed = numbered(2)[1]
    explain("photos")
    baylime("report", "out")
    before = {file: file.stat().st_ino for file in Path("out/report").rglob("*.jpg")}
    toys.picture(15).save(changed)
    explain("photos")
    monkeypatch.setattr(report, "_WORTH_PROCESSES", 1)
    baylime("report", "out")
    after = {file: file.stat().st_ino for file in Path("out/report").rglob("*.jpg")}
    assert len(after) == 2 and len(before.items() & after.items()) == 1
    [new] = after.keys() - before.keys()
    with Image.open(new) as picture:
        for x in (200, 224 + 200):  # the last cell is red in the photo and warm in the heat map
            red, _, blue = picture.getpixel((x, 200))
            assert red > blue + 100


def test_what_is_not_a_run_or_a_report_is_left_alone(monkeypatch):
    assert "not a folder" in baylime("report", "nowhere").stderr
    assert "holds no .baylime" in baylime("report", ".").stderr
    save_planted(2)
    Path("index.html").write_text("mine")
    assert "is no report's" in baylime("report", "out", "--out", ".").stderr
    assert Path("index.html").read_text() == "mine"
    monkeypatch.setattr(report, "MAX_RESULTS", 1)
    assert "too many" in baylime("report", "out").stderr


def test_the_gallery_sorts_filters_and_pages(visit):
    planted = save_planted(70)
    page = visit("out")

    def shows(rows):
        return page.locator(".card .name").all_text_contents() == [row[0] for row in rows]

    worst = sorted(planted, key=lambda row: min(row[3:]))
    assert shows(worst[:60])
    page.get_by_role("button", name="Next").click()
    assert shows(worst[60:])
    page.select_option("#sort", label="By class")
    assert shows(sorted(worst, key=lambda row: (row[1], row[0]))[:60])
    page.select_option("#class", label="b (1): 23")
    rows = [row for row in planted if row[1] == "b"]
    for column, key in enumerate(("confidence", "fit", "certainty"), start=2):
        page.select_option("#sort", label=f"Highest {key} first")
        page.fill(f"#{key}-from", "0.1")
        page.fill(f"#{key}-to", "0.9")
        rows = [row for row in rows if 0.1 < row[column] < 0.9]
        assert rows and shows(sorted(rows, key=lambda row: -row[column]))
    page.fill("#search", rows[0][0].upper())
    assert shows(rows[:1])
    page.get_by_role("button", name="Reset").click()
    page.get_by_text("1 to 60 of 70").wait_for()
    assert shows(worst[:60])


def test_names_stay_text_and_cards_open_by_keyboard(visit):
    toys.picture().save(f"{HOSTILE}.png")
    Path(f"{HOSTILE}.jpg").write_text("broken")
    Path("labels.txt").write_text(f"plain\n{HOSTILE}</script>\n")
    explain(".", "--labels", "labels.txt", "--out", HOSTILE)
    page = visit(HOSTILE)
    page.locator(".card").press("Enter")
    assert page.text_content("#detail-name") == f"{HOSTILE}</script> (1)"
    assert page.locator("#detail td").first.text_content() == "5"
    page.wait_for_function("document.querySelector('#detail img').naturalWidth > 0")
    page.keyboard.press("Escape")
    assert not page.is_visible("#detail")
    assert page.text_content(".card .name") == f"{HOSTILE}.png"
    assert page.locator("#failed td").first.text_content() == f"{HOSTILE}.jpg"
    row = table(Path(HOSTILE, "report/summary.csv"))[0]
    assert (row["name"], row["class"]) == (f"'{HOSTILE}.png", f"'{HOSTILE}</script>")


def test_the_shown_command_reproduces_the_run(visit):
    numbered(2, "my photos")
    explain("my photos", "--seed", "7", "--fill", "black", "--target", "plain")
    page = visit("out")
    assert not page.locator(".note").count()
    assert baylime(*shlex.split(page.text_content("pre").splitlines()[1])[1:]).exit_code == 0
    assert results("NEW_FOLDER") == results("out")


def test_an_unfinished_or_mixed_folder_says_so(visit):
    names = numbered(4)
    explain("photos")
    for name in names[1:]:
        Path(f"out/{name}.baylime").unlink()
    toys.quick(lambda x: x.new_tensor([[2.0, 5]]).expand(len(x), 2)).save("out/constant.baylime")
    page = visit("out")
    unfinished, mixed = page.locator(".note").all_text_contents()
    assert "at least 3 more" in unfinished and "weights_digest" in mixed
    assert page.locator(".card .name").first.text_content() == "constant"
