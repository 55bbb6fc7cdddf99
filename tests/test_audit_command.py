import errno
import os
import shutil
import signal
from functools import partial
from pathlib import Path

import audits
import pytest
import torch
import toys
from audits import MODULE, explain, launch, numbered, results, save_pictures, written
from PIL import Image

import baylime_torch as bl
from baylime_torch.audit import command, saving


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_one_photo_is_drawn_printed_and_reproducible_from_python(device):
    save_pictures("other.png", "photo.png")
    done = audits.baylime("explain", "photo.png", *audits.QUICK, "--device", device)
    saved = bl.load("out/photo.png.baylime")
    assert done.exit_code == 0
    assert "about 32 model calls" in done.stdout.splitlines()[0]
    assert str(saved) in done.stdout and f"seed {saved.settings.seed}" in done.stdout
    assert saved.top(1)[0].segment == 1
    with Image.open("out/photo.png.baylime.png") as figure:
        assert figure.width > 500
    again = bl.BayLime(audits.model(), prior=None, device=device).explain(
        "photo.png", segments="grid:16", n_samples=32, seed=saved.settings.seed
    )
    assert again.weights.equal(saved.weights)


def test_a_newcomer_can_try_one_thing_after_another():
    save_pictures("mine.png")
    toy = ("--model", "toys:small_classifier")
    assert explain("--example", *toy, "--target", "zebra").exit_code == 1
    assert explain("--example", *toy).exit_code == explain("mine.png", *toy).exit_code == 0
    first = written("out")
    assert len(first) == 2
    for _ in range(2):
        other = explain("mine.png", *toy, "--samples", "48")
        assert "--samples 32 (now --samples 48), so these go to out-2" in other.stdout
    assert bl.load("out-2/mine.png.baylime").settings.n_samples == 48
    assert written("out") == first and not Path("out-3").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nope.png", "--model", "never:loaded"], "nope.png: no such file"),
        (["good.png", "--model", "nonsense"], "nonsense"),
        (["good.png", "--target", "zebra"], "Unknown class 'zebra'"),
        (["white.png"], "NaN"),
        (["good.png", "white.png"], "1 of 2 images failed. white.png: The model's outputs are"),
    ],
)
def test_errors_take_one_line(arguments, cause):
    save_pictures("good.png")
    Image.new("RGB", (32, 32), "white").save("white.png")
    done = explain(*arguments)
    assert done.exit_code == 1
    assert cause in done.stderr and len(done.stderr.splitlines()) == 1


def test_results_do_not_depend_on_order_company_or_workers():
    save_pictures("a/x.png", "b/x.png", "b/y.png")
    explain("a", "b", "--out", "all", "--workers", "1")
    explain("b/y.png", "--out", "parts", "--workers", "3")
    explain("b", "a", "--out", "parts", "--workers", "3")
    assert len(set(results("all").values())) == 3
    assert results("parts") == results("all")


def test_bad_images_are_recorded_and_tried_again():
    names = numbered(22)
    whole = Path(names[3]).read_bytes()
    Path(names[3]).write_bytes(whole[:200])
    Path("photos/readme.txt").write_text("no image")
    first = explain("photos")
    assert first.exit_code == 1 and "damaged" in first.stderr
    assert "22 images, 1 other file skipped" in first.stdout
    assert "Explained 21 images; 0 finished earlier; 1 failed" in first.stdout
    Path(names[3]).write_bytes(whole)
    second = explain("photos")
    assert second.exit_code == 0 and "Explained 1 image; 21 finished earlier" in second.stdout
    assert "22 explained, 0 failed" in audits.baylime("report", "out").stdout


def test_a_run_in_which_all_fails_alike_stops_early_but_is_not_stuck():
    for name in numbered(23)[:21]:
        Image.new("RGB", (32, 32), "white").save(name)
    assert "Stopped, as the first 10 images all failed" in explain("photos").stderr
    explain("photos")  # it stops too, unless the first had already noted a few more failures
    for _ in range(2):  # the second time only failures are left, beside finished results
        assert "21 of 23 images failed" in explain("photos").stderr
    assert len(results("out")) == 2


def test_a_list_gives_targets_and_survives_a_missing_row():
    save_pictures("a.png", "b.png")
    Path("list.csv").write_text("path,target\na.png,plain\nb.png,\ngone.png,1\n")
    assert "gone.png: no such file" in explain("list.csv").stderr
    assert [bl.load(f"out/{name}.png.baylime").target for name in "ab"] == [0, 1]


@pytest.mark.parametrize(("name", "status"), [("SIGKILL", -signal.SIGKILL), ("SIGINT", 130)])
def test_the_same_command_resumes_after_a_signal(name, status):
    numbered(24)
    process = launch(*MODULE, "photos", "--workers", "1", SIGNAL=f"{name}:20")
    output = process.communicate()[0]
    before = written("out")
    assert process.returncode == status and 0 < len(before) < 24
    assert name == "SIGKILL" or "the same command resumes" in output
    Path(f"out/photos/.{'0' * 32}.partial").write_text("as if killed while writing")
    assert explain("photos").exit_code == explain("photos", "--out", "clean").exit_code == 0
    assert before.items() <= written("out").items()
    assert results("out") == results("clean")
    assert not list(Path("out").rglob("*.partial"))


@pytest.mark.parametrize("room", [0, 1, 2, 7, 8])
def test_the_same_command_resumes_after_a_full_disk(room, monkeypatch):
    numbered(6)
    writes = iter(range(room))

    def fsync(descriptor):
        if next(writes, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        full = explain("photos", "--workers", "1")
    assert full.exit_code == 1 and "No space left on device. Free some space" in full.stderr
    assert not list(Path("out").rglob("*.partial"))
    before = written("out")
    assert explain("photos").exit_code == explain("photos", "--out", "clean").exit_code == 0
    assert before.items() <= written("out").items()
    assert results("out") == results("clean")


@pytest.mark.parametrize(
    ("arguments", "variable", "cause"),
    [
        (["--seed", "1"], "", "--seed 0 (now --seed 1)"),
        (["--fill", "gray"], "", "--fill haze (now --fill gray)"),
        (["--compile"], "", "--no-compile (now --compile)"),
        ([], "BIAS", "other model weights"),
        ([], "SCALE", "another preprocessing or model"),
        ([], "OPAQUE", "another preprocessing or model"),
    ],
)
def test_other_settings_are_never_mixed_in(arguments, variable, cause, monkeypatch):
    first, second = numbered(2)
    if variable:
        monkeypatch.setenv(variable, "0.9")
    for _ in range(2):
        assert explain(first, "--out", "run").exit_code == 0
    if variable:
        monkeypatch.setenv(variable, "0.8")
    refused = explain(second, "--out", "run", *arguments)
    assert refused.exit_code == 1 and cause in refused.stderr and "--out run-2" in refused.stderr
    assert list(results("run")) == [first]


def test_only_changed_images_and_damaged_results_are_redone():
    changed, touched, cut, spoilt = numbered(4)
    explain("photos")
    before, status = written("out"), os.stat(changed)
    toys.picture(9).save(changed)
    os.utime(changed, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime(touched, (0, 0))
    os.truncate(f"out/{cut}.baylime", 5000)
    Path(spoilt).write_text("no longer an image")
    assert "1 already finished, 2 changed" in explain("photos").stdout
    assert bl.load(f"out/{changed}.baylime").top(1)[0].segment == 9
    assert bl.load(f"out/{cut}.baylime").top(1)[0].segment == 2
    kept = {file.stem for file, _ in before.items() & written("out").items()}
    assert kept == {"01.png", "03.png"}  # the last has no replacement
    assert [bool(row["error"]) for row in audits.summary()] == [False, False, False, True]


def test_the_working_folder_does_not_matter_to_a_resumed_run(tmp_path, monkeypatch):
    save_pictures("a/x.png", "b/x.png")
    out = tmp_path / "out"
    for folder in "ab":
        monkeypatch.chdir(tmp_path / folder)
        explain("x.png", "--out", out)
    before = written(out)
    assert len(before) == 2
    monkeypatch.chdir(tmp_path)
    assert "Nothing is left" in explain("a", "b").stdout
    assert written(out) == before


def test_a_moved_project_resumes(tmp_path, monkeypatch):
    numbered(2, "old/photos")
    monkeypatch.chdir("old")
    explain("photos")
    shutil.copytree(".", "../new")
    monkeypatch.chdir("../new")
    assert "Nothing is left" in explain("photos").stdout


def test_its_own_output_is_no_input_and_other_files_are_not_replaced():
    save_pictures("a.png", f"{'long' * 62}.png")
    explain(".", "--figures")
    audits.baylime("report", "out")
    assert explain(".").stdout.startswith("2 images, ")
    save_pictures("b.png")
    Path("out/b.png.baylime").write_text("saved from Python")
    assert "was not written by this run" in explain(".").stderr
    assert Path("out/b.png.baylime").read_text() == "saved from Python"


def test_many_figures_are_drawn_on_request_even_afterwards(monkeypatch):
    monkeypatch.setattr(command, "FEW", 1)
    numbered(2)
    audits.baylime("explain", "photos", *audits.QUICK)
    assert not list(Path("out").rglob("*.png"))
    explain("photos", "--figures", "--workers", "1")
    assert len(list(Path("out").rglob("*.png"))) == 2


def test_a_log_gets_the_time_left(monkeypatch):
    monkeypatch.setattr(command, "_LOG_SECONDS", 0)
    numbered(21)
    assert "21 of 21 images, 00:00 left" in explain("photos").stdout


def test_only_long_runs_are_compiled(monkeypatch):
    small, large = (bl.BayLime(torch.nn.Linear(n, n, device="meta")) for n in (10, 4000))
    monkeypatch.setattr(bl.BayLime, "runs_on", torch.device("cpu"))
    assert saving.compiling_pays(large, 5000, 1000)
    assert not saving.compiling_pays(large, 100, 1000)
    assert not saving.compiling_pays(small, 5000, 1000)
    monkeypatch.setattr(bl.BayLime, "runs_on", torch.device("cuda"))
    assert saving.compiling_pays(small, 5000, 1000)
    assert not saving.compiling_pays(large, 100, 1000)


def test_compiling_that_fails_is_not_tried_for_every_image(monkeypatch):
    tries = []

    def compiled(batch):
        tries.append(len(batch))
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", lambda net, **options: compiled)
    numbered(3)
    with pytest.warns(UserWarning, match="no compiler"):
        assert explain("photos", "--compile").exit_code == 0
    assert len(tries) == 1 and len(results("out")) == 3


def test_the_choice_to_compile_is_kept_on_resume(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    names = numbered(2)
    for name, pays in zip(names, (True, False), strict=True):
        monkeypatch.setattr(command, "compiling_pays", lambda *_, pays=pays: pays)
        assert "compiled" in explain(name).stdout
        assert bl.load(f"out/{name}.baylime").settings.compiled
