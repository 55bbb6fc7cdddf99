import csv
import io
import os
from pathlib import Path

import numpy as np
import pytest
from audits import save_pictures

from baylime_torch.audit.sources import Skipped, find_images, image_seed
from baylime_torch.views.tables import csv_text


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_pictures("data/a/x.png", "data/b/x.png", "data/é, y.JPG")


def names(*paths):
    return [item.name for item in find_images(paths)]


def test_every_way_to_give_an_image_gives_it_one_name():
    everything = ["data/a/x.png", "data/b/x.png", "data/é, y.JPG"]
    for paths in (["data"], ["."], ["data/**"], [Path("data").absolute()], ["data/a/..", "data/b"]):
        assert names(*paths) == everything
    assert names("data/b/x.png", "./data/a") == names("data/*/*.png") == everything[:2]


def test_names_outside_the_working_folder_do_not_depend_on_each_other(tmp_path, monkeypatch):
    monkeypatch.chdir("data/a")
    [alone] = names("../b/x.png")
    assert names("x.png", tmp_path / "data/b") == sorted([alone, "x.png"])
    assert ".." not in alone and not os.path.isabs(alone)


def test_seeds_follow_the_path_below_the_given_folder():
    before = [image_seed(0, item.relative) for item in find_images(["data"])]
    os.rename("data", "moved")
    assert [image_seed(0, item.relative) for item in find_images(["moved"])] == before
    assert len({*before, image_seed(1, "a/x.png")}) == 4


def test_only_images_are_taken_from_a_folder():
    save_pictures("data/no suffix", "data/.hidden/z.png", "data/._x.png", "data/[1].png")
    for name in ("data/notes.txt", "data/broken.jpg", "data/phone.heic"):
        Path(name).write_text("text")
    Path("data/a/x.baylime").write_text("saved beside its photo")
    Path("data/a/loop").symlink_to("..")
    os.mkfifo("data/pipe.png")
    skipped = Skipped()
    found = {item.path.name for item in find_images(["data"], skipped)}
    assert found == {"x.png", "é, y.JPG", "no suffix", "broken.jpg", "phone.heic", "[1].png"}
    assert {path.name for path in skipped.files} == {"notes.txt", "pipe.png"}
    assert "data/a/x.png" in names("data")
    assert names("data/[1].png") == ["data/[1].png"]


@pytest.mark.parametrize(
    ("path", "cause"), [("nope.png", "no such"), ("data/*.gif", "matches"), ("empty", "no image")]
)
def test_paths_without_images_are_refused(path, cause):
    Path("empty").mkdir()
    with pytest.raises(ValueError, match=cause):
        find_images([path])


@pytest.mark.parametrize(
    "text",
    [
        'path,target\na/x.png,3\n"é, y.JPG",\n',
        'a/x.png,3\n"é, y.JPG"',
        "\ufeffFile Name;Label\r\na\\x.png;3\r\n;\r\né, y.JPG;\r\n",
        "Images\n\nid\tclass\timage_path\n7\t3.0\ta/x.png\n8\t\té, y.JPG\n",
        ',path,label,target\n0, data/a/x.png ,cat, 3\n1,"data/é, y.JPG",dog,\n',
    ],
)
def test_lists_are_read_as_people_save_them(text):
    Path("data/list.csv").write_bytes(text.encode())
    found = [(item.name, item.target) for item in find_images(["data/list.csv"])]
    assert found == [("data/a/x.png", "3"), ("data/é, y.JPG", None)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"Path,path\nx.png,y.png\n", "Path and path"),
        (b"path,target\nx.png,tabby, tabby cat\n", "line 2"),
        (b"path,target\n,1\n", "line 2"),
        (b'path,target\nx.png,"cat\ny.png,dog\n', "unclosed"),
        (b"path,class,label\nx.png,1,2\n", "class and label"),
        (b"width,height\n1,2\n", "no column named path"),
        ("path\né.png".encode("cp1252"), "UTF-8"),
    ],
)
def test_ambiguous_lists_are_refused(content, cause):
    Path("list.csv").write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        find_images(["list.csv"])


def test_an_image_comes_once_for_each_of_its_targets():
    Path("list.csv").write_text("data/a/x.png,2\ndata/a/x.png,1\ndata/a/x.png,2\n")
    assert [item.target for item in find_images(["data/a", "list.csv"])] == ["2", "1"]


def test_links_in_circles_and_a_locked_folder_stop_nothing(monkeypatch):
    for name, points_at in (("self", "self"), ("one", "two"), ("two", "one"), ("a/up", "..")):
        Path("data", name).symlink_to(points_at)
    Path("data/b/up").symlink_to("..")
    assert names("data/**/*.png") == names("data")[:2] == ["data/a/x.png", "data/b/x.png"]
    scandir = os.scandir

    def locked(path):
        if Path(path).name == "b":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", locked)
    errors = [item.error for item in find_images(["data"])]
    assert errors == ["", "Cannot search data/b: Permission denied.", ""]


def test_a_class_is_not_taken_for_a_header():
    Path("list.csv").write_text("data/a/x.png,file\ndata/b/x.png,photo\n")
    assert [item.target for item in find_images(["list.csv"])] == ["file", "photo"]


def test_tables_keep_text_as_text_and_numbers_as_numbers():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\r=1", "a;=1", "a\n=1"]
    text = csv_text(["=name"], [[cell] for cell in formulas])
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)
    numbers = csv_text([], [[-2.5, np.int64(-3), 'a "b", c', None, float("nan")]])
    rows = csv.reader(io.StringIO(numbers), quoting=csv.QUOTE_NONNUMERIC)
    assert list(rows)[1] == [-2.5, -3, 'a "b", c', "", ""]
