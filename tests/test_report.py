import itertools
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import pytest
import toys
from audits import baylime, cells_audit, explain, numbered, results, table
from PIL import Image

import baylime_torch as bl
from baylime_torch.batch import contents, report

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
    page.set_default_timeout(60_000)
    for event in ("pageerror", "dialog"):
        page.on(event, lambda trouble: troubles.append(trouble))
    page.on("request", lambda r: r.url.startswith("file:") or troubles.append(r))

    def open_report(folder, width=1200, made=None):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto((made or report.write_report(folder)).page.absolute().as_uri())
        return page

    yield open_report
    page.context.close()
    assert not troubles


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
    rows = {row["name"]: row for row in table("out/report/summary.csv")}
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
    monkeypatch.setattr(contents, "_WORTH_PROCESSES", 1)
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
    monkeypatch.setattr(contents, "MAX_RESULTS", 1)
    assert "too many" in baylime("report", "out").stderr


def test_the_gallery_sorts_filters_and_pages(visit):
    planted = save_planted(70)
    page = visit("out")

    def shows(rows):
        return page.locator(".card .name").all_text_contents() == [row[0] for row in rows]

    worst = sorted(planted, key=lambda row: min(row[3:]))
    assert shows(worst[:60])
    page.click("#gallery-pager >> text=Next")
    assert page.evaluate("document.activeElement.textContent") == "Next"
    assert shows(worst[60:])
    page.select_option("#sort", label="By class")
    assert shows(sorted(worst, key=lambda row: (row[1], row[0]))[:60])
    page.select_option("#class", label="b (1): 23")
    rows = [row for row in planted if row[1] == "b"]
    for column, key in enumerate(("confidence", "fit", "certainty"), start=2):
        page.select_option("#sort", label=f"Highest {key} first")
        page.fill(f"#{key}-from", "0.1")
        page.fill(f"#{key}-to", "0.9")
        rows = [row for row in rows if 0.1 <= round(row[column], 2) <= 0.9]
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
    page.wait_for_selector("#detail svg text")
    page.keyboard.press("Escape")
    assert not page.is_visible("#detail")
    assert page.text_content(".card .name") == f"{HOSTILE}.png"
    assert page.locator("#failed td").first.text_content() == f"{HOSTILE}.jpg"
    row = table(Path(HOSTILE, "report/summary.csv"))[0]
    assert (row["name"], row["class"]) == (f"'{HOSTILE}.png", f"'{HOSTILE}</script>")


@pytest.mark.parametrize(
    "options",
    [
        ["--seed", "7", "--fill", "black", "--target", "plain"],
        ["--against", "plain", "--no-true-labels", "--output", "log_odds"],
        ["--kernel-width", "0.5", "--estimator", "linear", "--labels", "it's.txt"],
    ],
)
def test_the_shown_command_reproduces_the_run(options, visit, tmp_path):
    numbered(2, "my project/-my photos/red")
    numbered(1, "my project/-my photos/plain")
    os.chdir("my project")
    Path("it's.txt").write_text("Plain\nRed\n")
    assert explain(*options, "--", "-my photos").exit_code == 0
    page = visit("out")
    assert not page.locator(".note").count()
    os.chdir(tmp_path)
    (_, folder), (_, *arguments) = map(shlex.split, page.text_content("pre").splitlines())
    os.chdir(folder)
    assert baylime(*arguments).exit_code == 0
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


def names(page):
    return page.locator("#gallery .name").all_text_contents()


def fits_the_screen(page, selector="html"):
    return page.eval_on_selector(selector, "e => e.scrollWidth <= e.clientWidth")


def test_the_report_opens_on_patterns_which_lead_to_their_images(visit):
    cells_audit("out", red=4, green=1, bias=25)
    page = visit("out", 390)
    assert page.text_content("h2") == "What the model relies on" and fits_the_screen(page)
    assert page.text_content("h1").strip() == "Audit of RedDetector"
    first = page.locator(".pattern").first
    assert re.search(r"In 6 images \(50%\), no fixed place. 33% are errors", first.text_content())
    first.locator(".outline").nth(5).wait_for(state="attached")
    assert page.locator("#gallery-pager").bounding_box()["y"] > 800
    heat = Image.open(urlopen(page.get_attribute(".class img", "src")))
    assert heat.getpixel((15, 15))[2] < 50 < 240 < heat.getpixel((0, 15))[2]
    first.click()
    assert sorted(names(page)) == [f"{n:02}" for n in range(6)]
    assert "so the map shows log-odds" in page.text_content(".card")
    picture = Image.open(Path("out/report", page.get_attribute(".card img", "src")))
    assert np.asarray(picture)[:, 224:, 2].min() < 60
    page.go_back()
    page.get_by_text("1 to 12 of 12").wait_for()


def test_one_of_many_classes_can_be_found(visit):
    base = toys.quick(toys.red_classifier(), prior=None)
    for at, label in enumerate(["ant", "bee", "cat", "dog", "eel", "red_fox"]):
        replace(base, target=at, label=label).save(f"out/{at}.baylime")
    page = visit("out")
    assert page.locator(".class").count() == 4
    page.fill("#find-class", "Red fox")
    assert page.locator(".class h3").all_text_contents() == ["red_fox (5): 1 image"]


def test_accuracy_and_confusions_lead_to_errors_and_their_contrasts(visit):
    cells_audit("out", red=4, green=0)
    page = visit("out")

    def cells(table):
        return [row.split("\t") for row in page.locator(f"{table} tbody tr").all_inner_texts()]

    assert cells("#by-class") == [["miss (0)", "2", "0%", "2"], ["hit (1)", "10", "40%", "6"]]
    assert cells("#confusions") == [["hit (1)", "miss (0)", "6"], ["miss (0)", "hit (1)", "2"]]
    page.select_option("#show", "errors")
    assert len(names(page)) == 8
    page.locator("#confusions button").last.click()
    assert sorted(names(page)) == ["00", "01"]
    assert "Error: predicted hit, truly miss" in page.text_content(".card")
    page.click(".card")
    assert page.locator("#detail h2").last.text_content() == "Why hit and not miss"


def test_the_search_finds_classes_and_failures(visit):
    numbered(2)
    Path("photos/Bad_file.jpg").write_text("broken")
    Path("labels.txt").write_text("plain\nred_fox\n")
    explain("photos", "--labels", "labels.txt")
    page = visit("out")
    page.fill("#search", "red fox")
    assert len(names(page)) == 2 and not page.locator("#failed td").count()
    page.fill("#search", "bad_file")
    assert page.text_content("#failed td") == "photos/Bad_file.jpg"
    assert "but 1 failure below" in page.text_content("#gallery-pager")


def test_a_bound_takes_the_score_that_a_card_shows(visit):
    base = toys.quick(toys.red_classifier(), prior=None)
    for fit in (0.2449, 0.2451, 0.2549, 0.2551):
        replace(base, posterior=replace(base.posterior, r2=fit)).save(f"out/{fit}.baylime")
    page = visit("out")
    assert page.get_by_role("group", name="Fit, 0 to 1").is_visible()
    for end in ("from", "to"):
        page.fill(f"#fit-{end}", "0.25")
    assert names(page) == ["0.2451", "0.2549"]


def test_an_open_card_is_readable_on_a_phone(visit):
    fine = {"segments": toys.cells(per_side=32) // 8 % 128 + 100, "n_samples": 256}
    toys.quick(toys.red_classifier(), prior=None, explain=fine).save("out/a.baylime")
    page = visit("out", 390)
    page.click(".card")
    page.wait_for_selector("#detail text")
    tags = [tag.bounding_box() for tag in page.locator("#detail text").all()]
    assert len(tags) == 5 and all(10 < tag["height"] < 24 for tag in tags)
    for a, b in itertools.combinations(tags, 2):
        assert abs(a["x"] - b["x"]) >= a["width"] or abs(a["y"] - b["y"]) >= a["height"] - 3
    assert fits_the_screen(page, "#detail")


def test_an_open_card_follows_the_arrows_and_outlines_a_row(visit):
    save_planted(62)
    page = visit("out")
    page.select_option("#sort", label="By name")
    page.locator(".card").nth(59).click()
    scrolled = page.evaluate("scrollY")
    page.keyboard.press("ArrowRight")
    assert "060.jpg" in page.text_content("#detail-body")
    page.hover("#detail tbody tr")
    page.wait_for_selector("#detail .outline")
    box = page.eval_on_selector(
        "#detail .outline", "e => ['x', 'y', 'width'].map(k => e.getBBox()[k])"
    )
    assert box == pytest.approx([112] * 3, abs=2)  # the second cell of the second row
    page.mouse.move(2, 400)
    page.mouse.wheel(0, -500)
    page.wait_for_timeout(200)
    assert page.evaluate("scrollY") == scrolled
    page.keyboard.press("Escape")
    page.wait_for_function("document.activeElement.textContent.includes('060.jpg')")


def test_the_search_and_the_order_outlast_a_reload_and_going_back(visit):
    save_planted(24)
    page = visit("out")
    page.select_option("#sort", label="Highest fit first")
    page.fill("#search", "01")
    before = names(page)
    page.reload()
    assert names(page) == before and len(before) == 11
    page.goto("about:blank")
    page.go_back()
    assert names(page) == before and page.input_value("#search") == "01"


def test_a_card_gives_its_reason_its_scale_and_its_weights_in_points(visit):
    base = toys.quick(toys.red_classifier(), prior=None)
    for name, largest in (("a", 0.23), ("b", -0.5)):
        mean = base.weights / base.weights.max() * largest
        fit = replace(base.posterior, mean=mean, r2=0.1, covariance=base.covariance * 1e-16)
        replace(base, posterior=fit).save(f"out/{name}.baylime")
    page = visit("out")
    assert "Reliability 0.10, limited by its fit: the weights miss" in page.text_content(".card")
    page.select_option("#sort", label="By name")
    page.click(".card")
    assert page.text_content("#detail .scale") == "−23.0+23.0percentage points"
    assert page.locator("#detail td").nth(1).text_content() == "+23.0"
    colour = page.eval_on_selector(".positive", "e => getComputedStyle(e).color")
    linear = ((np.array(re.findall(r"\d+", colour), float) / 255 + 0.055) / 1.055) ** 2.4
    assert 1.05 / (linear @ [0.2126, 0.7152, 0.0722] + 0.05) > 4.5  # WCAG's contrast on white


def test_the_largest_weight_is_not_hidden_by_a_saturated_probability(visit):
    cells_audit("out/sure", red=6, green=0, bias=25)
    cells_audit("out/unsure", red=3, green=0)
    page = visit("out", 390)
    page.select_option("#sort", label="Largest weight first")
    assert [name.split("/")[0] for name in names(page)[:12]] == ["sure"] * 6 + ["unsure"] * 6
    assert "Largest weight +6.00 log-odds" in page.text_content(".card")
    page.click(".card")
    assert page.locator("#detail .scale").first.text_content() == "−6.00+6.00log-odds"
    assert page.locator("#detail td").all_text_contents()[1:3] == ["+6.00", "0.000"]
    assert fits_the_screen(page, "#detail")


def test_the_comparison_shows_both_maps_on_one_scale(visit):
    cells_audit(HOSTILE, red=4, green=3)
    cells_audit("after", red=0.2, green=3)
    made = bl.compare(HOSTILE, "after")
    page = visit(None, 390, made)
    assert HOSTILE in page.text_content("h1") and fits_the_screen(page)
    assert "hit: went" in page.locator(".pattern b").all_text_contents()
    assert page.locator("#explanations .card").count() == 6
    assert page.text_content("#predictions-pager span") == "No prediction changed."
    page.wait_for_selector("#explanations .outline")
    change = made.changes[0]
    assert change.before.limit == change.after.limit
    pictures = (
        made.page.parent / f"pictures/{c.picture}.jpg" for c in (change.before, change.after)
    )
    old, new = (Image.open(file).getpixel((224 + 28, 28))[2] for file in pictures)
    assert old < 100 < 160 < new  # the red cell was deep orange, and is pale
