"""An audit never loses, mixes or doubles results, whatever happens between two commands."""

import errno
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import toys
from audits import baylime, explain, numbered, results, save_pictures, summary, written

import baylime_torch as bl
from baylime_torch.audit.folder import Folder, Note

NAMES = ["photos/00.png", "photos/01.png", "photos/02.png"]


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    numbered(3)


def listing(*targets, file="list.csv"):
    Path(file).write_text("".join(f"{n},{t}\n" for n, t in zip(NAMES, targets, strict=False)))
    return file


def rows(*options, folder="out", column="top_segment"):
    return [(row["name"], row[column]) for row in summary(folder, *options)]


def complete():
    return "not complete" not in baylime("report", "out").stdout


def move_project(how=os.rename):
    os.chdir("..")
    how("project", "moved")
    os.chdir("moved")


def test_several_targets_share_a_folder_and_each_class_has_one_result():
    explain(listing("plain", "plain"))
    first = written("out")
    explain(listing("red", "red"))
    assert first.items() < written("out").items()
    assert bl.load("out/photos/00.png.1.baylime").label == "red"
    for spelling in (["--target", "1"], ["--target", "PLAIN"], []):
        assert explain(*NAMES[:2], *spelling).exit_code == 0
        assert "Nothing is left" in explain(*NAMES[:2], *spelling).stdout
    assert rows(column="class") == [(name, c) for name in NAMES[:2] for c in ("plain", "red")]
    assert complete() and not Path("out-2").exists()


def test_one_list_may_give_an_image_several_targets_and_unused_columns_are_named():
    lines = [f"{NAMES[0]},{target},x" for target in ("zebra", "red", "plain", "1")]
    Path("list.csv").write_text("\n".join(["path,target,wanted", *lines]))
    done = explain("list.csv")
    assert "Not used in list.csv: the column wanted." in done.stdout and "zebra" in done.stderr
    assert [row["class"] for row in summary()] == ["red", "plain", ""]


def test_a_misspelt_target_deletes_nothing_and_is_forgotten_once_corrected():
    explain(listing("plain", "red", "red"))
    before = written("out")
    assert explain(listing("plains", "reds", "reds", file="typo.csv")).exit_code == 1
    assert written("out") == before
    explain("list.csv")
    assert rows(column="error") == [(name, "") for name in NAMES] and complete()


def test_commands_that_run_at_once_do_not_take_each_others_place():
    base = toys.quick(toys.red_classifier(), prior=None)

    def save(target):
        note = Note("a.png", "/a.png", asked=(str(target),))
        return Folder(Path("out")).save(note, replace(base, target=target))

    with ThreadPoolExecutor(4) as pool:
        files = list(pool.map(save, range(8)))
    assert [bl.load(file).target for file in files] == [*range(8)]


@pytest.mark.parametrize("variable", ["SCALE", "OPAQUE"])
@pytest.mark.parametrize("change", ["move project", "rename photos"])
def test_the_model_is_checked_wherever_the_photos_went(change, variable, monkeypatch):
    monkeypatch.setenv(variable, "0.9")
    explain("photos")
    move_project() if change == "move project" else os.rename("photos", "pictures")
    monkeypatch.setenv(variable, "0.5")
    save_pictures("new.png")
    assert "another preprocessing or model" in explain(".", "--out", "out").stderr
    assert sorted(results("out")) == NAMES


def test_the_preprocessing_is_checked_with_no_photo_left(monkeypatch):
    explain("photos")
    shutil.rmtree("photos")
    save_pictures(*["new/b.png"] * 5, "new/a.png")
    assert explain("new/a.png", "--out", "out").exit_code == 0
    assert len(rows()) == 4  # as if the photos were on a disk that is unplugged
    shutil.move("new/b.png", "b.png")
    shutil.rmtree("new")
    monkeypatch.setenv("SCALE", "0.5")
    assert "another preprocessing or model" in explain("b.png", "--out", "out").stderr


@pytest.mark.parametrize("how", [None, os.rename, shutil.copytree])
def test_renamed_edited_and_deleted_photos_leave_one_true_row_each(how):
    Path("photos/bad.png").write_text("broken")
    explain("photos")
    before = results("out")
    if how:
        move_project(how)
    os.renames(NAMES[0], "photos/sorted/first.png")
    toys.picture(9).save(NAMES[1])
    for name in (NAMES[2], "photos/bad.png"):
        os.rename(name, Path("..", Path(name).name))
    said = explain("photos").stdout
    assert "1 already finished, 1 changed" in said and "1 earlier result have gone" in said
    assert rows() == [(NAMES[1], "9"), ("photos/sorted/first.png", "0")] and complete()
    assert results("out")["photos/sorted/first.png"] == before[NAMES[0]]
    assert results("out")[NAMES[2]] == before[NAMES[2]] and len(rows("--all")) == 3
    os.rename("../02.png", NAMES[2])
    assert "Nothing is left" in explain("photos").stdout
    assert len(rows()) == len(results("out")) == 3


def test_the_data_moves_alone_with_copies_an_edit_and_a_deletion():
    for name in ("twin", "triplet"):
        shutil.copy(NAMES[0], f"photos/{name}.png")
    explain("photos")
    os.rename("photos", "data")
    toys.picture(9).save("data/01.png")
    os.remove("data/02.png")
    assert "3 already finished, 1 changed" in explain("data").stdout
    cells = {"00": "0", "01": "9", "triplet": "0", "twin": "0"}
    assert rows() == [(f"data/{name}.png", cell) for name, cell in cells.items()] and complete()


@pytest.mark.parametrize("seed", range(6))
def test_results_follow_their_photos_through_any_exchange_of_names(seed):
    explain("photos")
    explain("photos", "--target", "plain")
    rng, folder, cells = random.Random(seed), Path("photos"), dict(enumerate(range(3)))
    before = set(results("out").values())
    for step in range(3):
        contents = {cell: (folder / f"{at:02}.png").read_bytes() for at, cell in cells.items()}
        shutil.rmtree(folder)
        folder = rng.choice([folder, Path(f"photos{step}")])
        folder.mkdir()
        kept = [*contents][step == 1 and seed % 2 :]  # or one is deleted, and may leave its name
        cells = dict(sorted(zip(rng.sample(range(4), len(kept)), kept, strict=True)))
        for at, cell in cells.items():
            (folder / f"{at:02}.png").write_bytes(contents[cell])
        assert "Nothing is left" in explain(folder).stdout
        named = {f"{folder}/{at:02}.png": cell for at, cell in cells.items()}
        assert rows() == [(name, str(cell)) for name, cell in named.items() for _ in range(2)]
        assert all(bl.load(f"out/{n}.baylime").top(1)[0].segment == c for n, c in named.items())
        assert set(results("out").values()) == before and complete()


def test_a_closed_pipe_is_no_failure_to_write(monkeypatch):
    def echo(text):
        if "Saved" in text:
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr("click.echo", echo)
    assert explain("photos").stderr == ""


def test_an_edit_outdates_the_photos_other_targets_and_may_change_its_prediction():
    toys.picture(-1).save(NAMES[0])  # with no red
    explain(NAMES[0])
    explain(NAMES[0], "--target", "red")
    toys.picture(3).save(NAMES[0])
    explain(NAMES[0])
    assert [(row["class"], row["top_segment"]) for row in summary()] == [("red", "3")]


@pytest.mark.parametrize("damage", ["tail", "middle", "empty", "swapped"])
def test_a_damaged_result_is_made_again(damage):
    explain("photos")
    before = results("out")
    whole, half = before[NAMES[0]], len(before[NAMES[0]]) // 2
    spoilt = {
        "tail": whole[:-600] + bytes(600),
        "middle": whole[:half] + bytes([whole[half] ^ 1]) + whole[half + 1 :],
        "empty": b"",
        "swapped": before[NAMES[1]],
    }
    Path(f"out/{NAMES[0]}.baylime").write_bytes(spoilt[damage])
    assert "2 already finished" in explain("photos").stdout
    assert results("out") == before


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b"\xff\0"])
@pytest.mark.parametrize("kind", ["run", "command", "image", "failure"])
def test_damaged_notes_stop_nothing_and_lose_nothing(kind, content):
    Path("photos/bad.png").write_text("broken")
    explain("photos", "--target", "plain")
    explain("photos")
    before = results("out")
    for note in Path("out/_baylime", kind).iterdir():
        note.write_bytes(content)
    assert "--seed 0 (now --seed 1)" in explain("photos", "--out", "out", "--seed", "1").stderr
    assert "1 of 4 images failed" in explain("photos").stderr
    assert results("out") == before and len(rows()) == 7


def test_a_report_of_a_part_or_of_several_audits_follows_their_notes():
    explain("photos", "--out", "all/one")
    os.remove(NAMES[2])
    Path("photos/bad.png").write_text("broken")
    explain("photos", "--out", "all/one")
    left = ["00.png", "01.png", "bad.png"]
    assert [name for name, _ in rows(folder="all")] == [f"one/photos/{name}" for name in left]
    assert [name for name, _ in rows(folder="all/one/photos")] == left


def test_a_folder_of_version_1_reports_and_resumes_after_a_move(monkeypatch):
    shutil.copytree(Path(__file__).parent / "data/audit_version_1", "../old")
    os.chdir("../old")
    os.rename("audit", "out")
    before = results("out")
    assert [row["class"] for row in summary()] == ["plain", "red", "red", "red", ""] and complete()
    with monkeypatch.context() as patch:
        patch.setenv("SCALE", "0.5")
        assert "another preprocessing" in explain("photos", "--out", "out").stderr
    toys.picture(9).save("photos/03.png")
    toys.picture(12).save("photos/bad.png")
    assert "3 already finished, 1 changed" in explain("photos", "list.csv").stdout
    assert [cell for _, cell in rows()] == ["0", "1", "2", "9", "12"] and complete()
    assert len(before.items() & results("out").items()) == 3
    assert Path("out/report/index.html").read_text().count("<pre>") == 1
