import re
import shutil
from dataclasses import replace

import pytest
import torch
import toys
from click.testing import CliRunner
from test_plot_targets import SEEN_BOX, asked

import baylime_torch as bl
from baylime_torch.cli import main
from baylime_torch.results import refits

LABELS = toys.cells() * 3 + 10  # so that a label is never a position


def curved(z):
    return 3 * z[:, 5] - 2 * z[:, 10] + 2 * z[:, 5] * z[:, 6] + z[:, 1] * z[:, 2] * z[:, 3] - 1


def explained(function=curved, **options):
    model = toys.mask_model(function, toys.cells())
    explain = {"segments": LABELS, "target": 1} | options.pop("explain", {})
    return toys.quick(model, torch.ones(3, 32, 32), explain=explain, **{"prior": None} | options)


@pytest.fixture(scope="module")
def ex():
    return explained(prior={"hint": (toys.cells() % 4 == 1).float()})


@pytest.fixture(scope="module")
def explorer(ex):
    return ex.explore()


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if found is None:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found)


@pytest.fixture
def visit(browser, tmp_path):
    """Open HTML from a file, offline. Any error, dialog or other request fails the test."""
    page = browser.new_page(offline=True, viewport={"width": 1200, "height": 1000})
    page.set_default_timeout(120_000)
    path, faults = tmp_path / "page.html", []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: faults.append(message.text))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith((path.as_uri(), "data:")) or faults.append(r.url))

    def show(html):
        path.write_text(html, "utf-8")
        page.goto(path.as_uri())
        return page

    yield show
    page.close()
    assert faults == []


def read(sentence):
    """Return the label, and the weight and interval, that a sentence of the page gives."""
    found = re.match(
        r"Segment (\d+): weight (\S+?)(?: percentage points)?, 95% interval (\S+) to (\S+)\. ",
        sentence,
    )
    return int(found[1]), [float(number.replace("−", "-")) for number in found.groups()[1:]]


def assert_shows(page, fit, factor=100):
    sentences = page.locator(".row").evaluate_all("rows => rows.map(row => row.ariaLabel)")
    shown = dict(map(read, sentences))
    assert len(shown) == len(fit.weights)
    for w in fit.top(len(shown)):
        expected = [factor * w.weight, factor * w.low, factor * w.high]
        assert shown[w.segment] == pytest.approx(expected, rel=6e-3, abs=6e-4)
    r2 = "R² is undefined" if fit.r2 != fit.r2 else f"R² = {fit.r2:.2f}"
    assert ("R² is below zero" if fit.r2 < 0 else r2) in page.inner_text("#fit")


def point_at(page, picture, x, y):
    box = page.locator(f"{picture} image").bounding_box()
    page.mouse.move(box["x"] + x * box["width"], box["y"] + y * box["height"])
    return page.inner_text("#readout")


def test_it_opens_on_the_explanation_as_saved_and_not_on_a_refit(visit, ex):
    saved = replace(ex, posterior=replace(ex.posterior, mean=ex.weights.flip(0), r2=0.12))
    page = visit(saved.explore().html)
    assert_shows(page, saved)
    assert "no evidence of causation" in page.inner_text("main")


def test_pointing_at_a_segment_or_its_bar_shows_weight_and_interval(visit, ex, explorer):
    page = visit(explorer.html)
    low, high = ex.interval()
    for picture, cell in (("#map", 6), ("#photo", 9), ("#map", 15)):
        label, numbers = read(point_at(page, picture, (cell % 4 + 0.9) / 4, (cell // 4 + 0.1) / 4))
        assert label == cell * 3 + 10
        assert numbers == pytest.approx(
            [100 * v[cell].item() for v in (ex.weights, low, high)], rel=6e-3, abs=6e-4
        )
        assert page.inner_text("[aria-selected=true]").split()[0] == str(label)
    page.hover("#bar-10")
    assert re.match(r"Segment 40: .* lowers the probability", page.inner_text("#readout"))
    outline = page.locator("#photo .chosen").first.evaluate("p => [p.getBBox().x, p.getBBox().y]")
    assert outline == [160, 160]


def test_the_keyboard_reaches_every_segment_and_control(visit, ex, explorer):
    page, ranked = visit(explorer.html), [w.segment for w in ex.top(16)]
    for key, rank in (("Tab", 0), ("ArrowDown", 1), ("End", 15), ("ArrowUp", 14), ("Home", 0)):
        page.keyboard.press(key)
        assert read(page.inner_text("#readout"))[0] == ranked[rank]
    for key in ("Tab", "ArrowLeft", "Tab", "End", "Tab", "Home"):
        page.keyboard.press(key)
    assert_shows(page, ex.refit(None, n_samples=32, kernel_width=1))
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert_shows(page, ex)


def test_sliders_show_pythons_refits_at_the_values_that_they_name(visit, ex, explorer):
    page = visit(explorer.html)
    for samples, width in ((0, 0), (1, 4), (2, 1)):
        page.fill("#samples", str(samples))
        page.fill("#width", str(width))
        count, kernel = (page.inner_text(f"#{name}-value") for name in ("samples", "width"))
        assert_shows(page, ex.refit(n_samples=int(count), kernel_width=float(kernel)))
    page.click("#reset")
    page.fill("#prior", "2")
    assert_shows(page, ex.refit(refits.fit_sliders(ex, ex.posterior, ex.refit).priors["firm"]))
    assert "forced" in page.inner_text("#state")


@pytest.mark.parametrize("kind", ["none", "map", "mean", "full"])
def test_firmer_steps_draw_the_weights_to_the_prior(kind, ex):
    mean = torch.linspace(-0.1, 0.1, 16).double() * (kind != "none")
    prior = {"none": None, "mean": bl.Prior(mean), "full": bl.Prior(mean, 50, 20)}
    if kind == "map":  # a map of two values, at its best scale, is the mean weight under each
        hinted = torch.arange(16) % 4 == 1
        mean = torch.where(hinted, ex.weights[hinted].mean(), ex.weights[~hinted].mean())
    else:
        ex = ex.refit(prior[kind])
    steps = list(refits.fit_sliders(ex, ex.posterior, ex.refit).priors.values())[-4:]
    gaps = [float((fit.weights - mean).norm()) for fit in (ex, *map(ex.refit, steps[1:]))]
    assert gaps == sorted(gaps, reverse=True) and gaps[-1] < 0.05 * gaps[0]


def test_a_large_explanation_moves_one_slider_at_a_time(visit, ex, monkeypatch):
    monkeypatch.setattr(refits, "_BUDGET", 0)
    page = visit(ex.explore().html)
    page.fill("#samples", "0")
    page.fill("#width", "0")
    assert page.inner_text("#samples-value") == "64"
    assert_shows(page, ex.refit(kernel_width=0.125))


def test_names_stay_text_and_explorers_share_a_notebook(visit, ex, explorer):
    name = "</title></script><img src=x onerror=alert(1)>\"'&amp;{{7*7}} 猫"
    odd = explained(prior={name: toys.noise(4, 4)}, output="log_odds", explain={"n_samples": 16})
    odd = replace(odd, label=name + "\udc80", settings=replace(odd.settings, model=name))
    page = visit(
        f"<meta charset=utf-8>{explorer._repr_html_()}{odd.explore(name=name)._repr_html_()}"
    )
    first, second = page.frames[1:]
    assert second.inner_text("#label") == name + "?"
    assert second.text_content("main").count(name) == 5 and not second.locator("img").count()
    first.fill("#samples", "0")
    assert_shows(first, ex.refit(n_samples=8))
    assert_shows(second, odd, factor=1)


def test_a_constant_model_reads_as_all_zero(visit):
    page = visit(explained(lambda z: 0 * z[:, 0], explain={"n_samples": 16}).explore().html)
    page.fill("#width", "0")
    assert "Every weight is zero" in page.inner_text("#fit") and page.is_disabled("#prior")
    assert "no difference" in point_at(page, "#map", 0.4, 0.4)
    assert "NaN" not in page.inner_html("main")


def test_pixels_outside_the_region_belong_to_no_segment(visit):
    region = torch.ones(32, 32, dtype=torch.bool)
    region[10:14, 10:14] = False  # a hole in segment 25
    page = visit(explained(explain={"region": region, "n_samples": 8}).explore().html)
    assert point_at(page, "#map", 12 / 32, 12 / 32).startswith("Point at")
    assert point_at(page, "#map", 9 / 32, 12 / 32).startswith("Segment 25")
    assert "not examined" in page.inner_text(".key")


def test_a_bar_turns_a_volume_to_a_slice_through_its_segment(visit):
    labels = toys.cells(8, 2) + 4 * (torch.arange(40) // 10).view(-1, 1, 1)
    model = bl.Classifier(lambda x: x[:, :, 20:30, :4, 4:].mean((1, 2, 3, 4)), task="regression")
    explain = {"segments": labels, "preprocessed": True, "n_samples": 32}
    ex = toys.quick(model, torch.ones(1, 40, 8, 8), prior=None, explain=explain)
    page = visit(ex.explore().html)
    assert re.match(r"Segment 9: .* raises the predicted value", point_at(page, "#map", 0.7, 0.2))
    page.hover("#bar-14")
    assert int(page.inner_text("#slice-value")) >= 30
    page.fill("#slice", "0")
    assert point_at(page, "#map", 0.7, 0.2).startswith("Segment 1:")


def with_posterior(ex, **changes):
    return replace(ex, posterior=replace(ex.posterior, **changes))


def test_top_segments_that_turn_their_sign_are_a_changed_answer(visit, ex):
    page = visit(with_posterior(ex, mean=-ex.weights).explore().html)
    page.fill("#width", "3")
    state = page.inner_text("#state")
    assert state.startswith("The answer changed: 0 of") and "now have the opposite sign" in state
    page = visit(ex.explore().html)
    page.fill("#width", "3")
    assert re.match("A what-if: [45] of the saved top 5", page.inner_text("#state"))


def test_trust_is_put_in_words_that_fit_its_value(visit):
    verdicts = {
        3.3: "3.3: the samples support this map",
        0.4: "0.4: the samples give this map no clear support",
        -2.5: "−2.5: the samples support the opposite",
    }
    maps = {f"map {z}": toys.noise(4, 4, seed=at) for at, z in enumerate(verdicts)}
    ex = explained(prior=maps, explain={"n_samples": 16})
    ex = with_posterior(ex, trust=dict(zip(maps, verdicts, strict=True)))
    text = visit(ex.explore().html).inner_text("#trust")
    assert all(verdict in text for verdict in verdicts.values())
    assert text.count("no clear support") == 1


def test_a_clicked_bar_stays_chosen_on_the_way_to_a_slider(visit, explorer):
    page = visit(explorer.html)
    page.click("#bar-5")
    slider, bar = (page.locator(name).bounding_box() for name in ("#prior", "#bar-5"))
    page.mouse.move(bar["x"] + 50, slider["y"], steps=30)
    page.fill("#samples", "1")
    assert point_at(page, "#map", 0.9, 0.9).startswith("Segment 25:")
    page.click("#bar-10")
    assert point_at(page, "#map", 0.9, 0.9).startswith("Segment 40:")
    for let_go in (lambda: page.click("#bar-10"), lambda: page.keyboard.press("Escape")):
        let_go()
        assert point_at(page, "#map", 0.9, 0.9).startswith("Segment 55:")
        page.click("#bar-10")


def test_on_a_phone_the_map_stays_in_view_of_every_slider(visit, explorer):
    page = visit(explorer.html)
    page.set_viewport_size({"width": 390, "height": 700})
    for name in ("#samples", "#width", "#prior"):
        page.click(name, position={"x": 5, "y": 5})
        heat, slider = (page.locator(part).bounding_box() for part in ("#map", name))
        assert heat["y"] >= 0 and heat["y"] + heat["height"] < slider["y"] < 700
        state = page.locator("#state").bounding_box()
        assert slider["y"] + slider["height"] <= state["y"] <= 701 - state["height"]
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_page_names_its_image(visit, ex):
    page = visit(ex.explore(name="cats/tom.jpg").html)
    assert page.title().startswith("cats/tom.jpg") and "For cats/tom.jpg" in page.inner_text("main")


def fills(page, picture):
    """Return each segment's (red, green, blue) in a heat map."""
    styles = page.locator(f"{picture} .region").evaluate_all("all => all.map(p => p.style.fill)")
    return torch.tensor([[int(n) for n in re.findall(r"\d+", style)] for style in styles])


def test_negligible_weights_are_pale_plain_numbers_beside_their_log_odds(visit):
    page = visit(explained(lambda z: 12 + 2 * z[:, 5] - z[:, 10]).explore().html)
    assert "never moved the probability" in page.inner_text("#negligible")
    assert not re.search(r"\de[-+]\d", page.inner_text("main") + point_at(page, "#map", 0.4, 0.4))
    assert fills(page, "#map").min() > 245
    refit = fills(page, "#layer-0")
    assert refit[5].tolist() == [213, 94, 0] and refit[10, 2] > refit[10, 0] + 50
    assert page.inner_text("#layer-0-scale").split() == ["−2.00", "log-odds", "+2.00"]


def test_the_prior_and_what_it_changed_are_shown(visit, ex, explorer):
    page = visit(explorer.html)
    assert (fills(page, "#layer-0")[:, 2] < 50).tolist() == [at % 4 == 1 for at in range(16)]
    pulled = ex.refit(bl.Prior(torch.eye(16)[15], 1e6))
    page = visit(pulled.explore().html)
    assert re.fullmatch(r"\+(9\d\.\d|10\d) percentage points", page.inner_text("#change"))
    change = fills(page, "#layer-1")
    assert change[15, 0] > change[15, 2] + 150 and change[5, 2] > change[5, 0] + 50


@pytest.mark.parametrize(
    ("case", "said", "factor"),
    [("box", "the detection score is 0.784", 1), ("pixels", "the mean probability is", 100)],
)
def test_the_box_or_mask_is_outlined_and_its_quantity_named(visit, case, said, factor):
    ex = asked(case)
    page = visit(ex.explore().html)
    assert said in page.inner_text("main")
    assert_shows(page, ex, factor)
    corners = """p => { const b = p.getBBox(), side = p.ownerSVGElement.viewBox.baseVal.width;
        return [b.x, b.y, b.x + b.width, b.y + b.height].map(v => 64 * v / side); }"""
    for picture in ("#photo", "#map"):
        assert page.eval_on_selector(f"{picture} .marked", corners) == pytest.approx(SEEN_BOX)


def test_both_classes_and_the_other_image_are_shown(visit):
    key = visit(asked("contrast").explore().html).inner_text(".key")
    assert re.match(r"speaks for Staffordshire bullterrier\s+speaks for American", key)
    page = visit(asked("similarity").explore().html)
    assert page.eval_on_selector("#other", "image => image.naturalWidth") == 64
    assert "the cosine is" in page.inner_text("main")


def test_the_command_writes_the_same_page_and_spares_the_explanation(ex, explorer, tmp_path):
    file = tmp_path / "cat.jpg.baylime"
    ex.save(file)
    saved = file.read_bytes()
    assert CliRunner().invoke(main, ["explore", str(file)]).exit_code == 0
    assert (tmp_path / "cat.jpg.html").read_text("utf-8") == ex.explore(name="cat.jpg").html
    for arguments, cause in (
        ([file, "--out", file], "would replace"),
        ([tmp_path / "no"], "no such"),
        (
            [tmp_path],
            "is a folder. Name one .baylime file in it, or see them all with: baylime rep",
        ),
    ):
        result = CliRunner().invoke(main, ["explore", *map(str, arguments)])
        assert result.exit_code == 1 and cause in result.output
    with pytest.raises(ValueError, match="named like an explanation"):
        explorer.save(file)
    assert file.read_bytes() == saved
