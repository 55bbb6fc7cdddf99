"""True classes, from folders, lists and datasets, and the contrast that explains an error."""

import os
import shutil
from pathlib import Path

import audits
import pytest
import torch
import toys
from audits import baylime, explain, results, summary, written
from timm.data import ImageNetInfo
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder

import baylime_torch as bl
from baylime_torch.audit.sources import find_images
from baylime_torch.audit.truths import with_true_classes

OPTIONS = {"segments": "grid:16", "n_samples": 32}
RIGHT = [("plain", "plain", "True"), ("plain", "red", "False"), ("red", "red", "True")]


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, cell in (("Plain/a", -1), ("Plain/wrong", 3), ("red/deep/c", 7)):
        Path("val", name).parent.mkdir(parents=True, exist_ok=True)
        toys.picture(cell).save(f"val/{name}.png")


def verdicts(folder="out"):
    return [(row["true_class"], row["predicted_class"], row["correct"]) for row in summary(folder)]


def test_folders_that_name_classes_are_used_and_the_run_says_so():
    said = explain("val").stdout
    assert "True classes of 3 of 3 images come from their folders' names" in said
    assert "plain, mistaken for red" in said and verdicts() == RIGHT
    assert "1 of 3 images with a true class are errors" in baylime("report", "out").stdout
    assert "Nothing is left" in explain("val").stdout
    explain("val/Plain/wrong.png", "--out", "alone")
    assert verdicts("alone") == RIGHT[1:2]
    assert "True classes" not in explain("val", "--no-true-labels", "--out", "none").stdout
    assert {true for true, _, _ in verdicts("none")} == {""} and len(results("none")) == 3


def test_an_error_is_contrasted_with_its_true_class_at_no_further_call():
    explainer, image = bl.BayLime(toys.small_classifier()), toys.picture()
    predicted = explainer.explain(image, **OPTIONS).target
    true = (predicted + 3) % 10
    wrong, right = bl.explain_many(explainer, [(image, true), (image, predicted)], **OPTIONS)
    assert right.contrast is None and right.explanation.true_class.number == predicted
    assert wrong.contrast.target == bl.Contrast(predicted, true)
    assert wrong.contrast.model_calls == right.explanation.model_calls
    seed = wrong.contrast.settings.seed
    a, b = explainer.explain(image, target=[predicted, true], seed=seed, **OPTIONS)
    logs = [torch.nn.functional.logsigmoid(ex.samples.scores) for ex in (a, b)]
    torch.testing.assert_close(wrong.contrast.samples.scores, logs[0] - logs[1], atol=1e-4, rtol=0)
    wrong.explanation.save("saved/0.baylime")
    wrong.contrast.save("saved/0-why.baylime")
    assert [(row["name"], row["contrast_file"]) for row in summary("saved")] == [
        ("0", "0-why.baylime")
    ]


def test_a_lost_contrast_is_made_again_and_a_relabelled_image_is_redone():
    explain("val")
    before, contrast = results("out"), Path("out", summary()[1]["contrast_file"])
    assert bl.load(contrast).label == "red rather than plain"
    assert baylime("explore", contrast, "--out", "page.html").exit_code == 0
    assert '<bdi id="name">wrong.png</bdi>' in Path("page.html").read_text()
    contrast.unlink()
    assert "2 already finished" in explain("val").stdout and results("out") == before
    os.rename("val/Plain/wrong.png", "val/red/wrong.png")
    assert "1 changed" in explain("val").stdout
    assert verdicts() == [RIGHT[0], RIGHT[2], RIGHT[2]]
    assert bl.load("out/val/red/wrong.png.baylime").true_class == (1, "red")
    assert not any(row["contrast_file"] for row in summary())
    assert "not complete" not in baylime("report", "out").stdout


@pytest.mark.parametrize(
    ("header", "explained"),
    [("true_class", "red"), ("Ground truth", "red"), ("y_true", "red"), ("label", "plain")],
)
def test_a_list_gives_true_labels_which_outlast_it(header, explained):
    shutil.copy("val/Plain/wrong.png", "a.png")
    Path("list.csv").write_text(f"path,{header}\na.png,plain\n")
    assert "1 of 1 images come from the list" in explain("list.csv").stdout
    assert verdicts() == RIGHT[1:2] and summary()[0]["class"] == explained
    explain("a.png")
    assert set(verdicts()) == {RIGHT[1]} and all(row["contrast_file"] for row in summary())


def test_labels_that_name_no_class_are_named_and_two_for_one_image_are_refused():
    Path("list.csv").write_text("path,true_label\nval/Plain/a.png,zebra\nval/Plain/wrong.png,1\n")
    assert "such as 'zebra', name no class" in explain("list.csv").stdout
    assert verdicts() == [("", "plain", ""), RIGHT[2]]
    Path("list.csv").write_text("path,truth\nval/Plain/a.png,red\nval/Plain/a.png,plain\n")
    assert "has the true labels plain and red" in explain("list.csv").stderr


def test_folders_count_only_by_name_and_beside_another_class():
    info = ImageNetInfo()
    model = bl.Classifier(abs, labels=[info.index_to_description(i) for i in range(1000)])
    folders = {
        "imagenet/n02119022": 277,
        "imagenet/n01440764": 0,
        "named/Red_Fox": 277,
        "named/Vulpes macrotis": 278,
        "named/crane": None,  # a bird or a machine
        "named/other": None,
        "batches/0": None,
        "batches/1": None,
        "home/library": None,
    }
    audits.save_pictures(*(f"all/{folder}/a.png" for folder in folders))
    items = with_true_classes(find_images(["all"]), model)[0]
    found = {item.relative[:-6]: item.true_class and item.true_class.number for item in items}
    assert found == folders


def test_a_finished_audit_of_version_1_gains_labels_without_being_redone():
    shutil.copytree(Path(__file__).parent / "data/audit_version_1", "old")
    os.chdir("old")
    before = written("audit")
    Path("truth.csv").write_text("path,true_class\nphotos/01.png,plain\nphotos/02.png,red\n")
    assert "Nothing is left" in explain("truth.csv", "--out", "audit").stdout
    assert verdicts("audit")[1:3] == RIGHT[1:] and written("audit") == before


def test_an_image_folder_is_named_by_path_and_its_labels_by_name():
    os.rename("val/red", "val/RED")
    os.rename("val/Plain", "val/plain")  # so that the dataset's order is not the model's
    explainer, data = bl.BayLime(audits.model(), prior=None), ImageFolder("val")
    outcomes = list(bl.explain_many(explainer, data, **OPTIONS))
    assert [Path(o.name) for o in outcomes] == [Path(path) for path, _ in data.samples]
    assert [o.explanation.true_class.name for o in outcomes] == ["red", "plain", "plain"]
    [part] = bl.explain_many(explainer, Subset(data, [2]), use_labels=True, **OPTIONS)
    assert (part.name, part.explanation.label) == (outcomes[2].name, "plain")
    assert part.explanation.settings.seed == outcomes[2].explanation.settings.seed


def test_joined_datasets_each_keep_their_own_class_names():
    shutil.copytree("val/red", "more/red")
    data = ImageFolder("more") + Subset(ImageFolder("val"), [0, 2])
    outcomes = bl.explain_many(bl.BayLime(audits.model(), prior=None), data, **OPTIONS)
    found = [(Path(o.name).parts[:2], o.explanation.true_class.name) for o in outcomes]
    assert found == [(("more", "red"), "red"), (("val", "Plain"), "plain"), (("val", "red"), "red")]


def test_labels_that_cannot_be_the_models_classes_are_not_used():
    explainer = bl.BayLime(toys.small_classifier(), prior=None)  # ten classes without names
    images = torch.stack([toys.noise(3, 64, 64)] * 2)
    for data, options in (
        (ImageFolder("val"), {}),
        (TensorDataset(images, torch.tensor([-1, 10])), {"preprocessed": True}),
        (TensorDataset(images, torch.eye(2)), {"preprocessed": True}),
    ):
        outcomes = bl.explain_many(explainer, data, **OPTIONS, **options)
        assert {outcome.explanation.true_class for outcome in outcomes} == {None}
