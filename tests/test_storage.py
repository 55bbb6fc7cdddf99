"""`.baylime` files."""

import os
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from toys import cells, quick, red_classifier

import baylime_torch as bl
from baylime_torch.results import storage


@pytest.fixture
def saved(tmp_path):
    quick(red_classifier()).save(tmp_path / "red.baylime")
    return tmp_path / "red.baylime"


@pytest.mark.parametrize("prior", [None, "gradcam", bl.Prior(torch.ones(15), 2.0)])
def test_round_trip_keeps_everything(prior, tmp_path):
    result = quick(red_classifier(), prior=prior, explain={"segments": cells() * 70_000 - 1})
    result.save(tmp_path / "new" / "a.baylime")
    loaded = bl.load(tmp_path / "new" / "a.baylime")
    for name in ("weights", "covariance", "segments", "photo"):
        assert getattr(loaded, name).equal(getattr(result, name))
    for name in ("settings", "label", "target", "prediction", "model_calls", "trust", "r2"):
        assert getattr(loaded, name) == getattr(result, name)
    assert loaded.refit(kernel_width=0.5).weights.equal(result.refit(kernel_width=0.5).weights)
    loaded.save(tmp_path / "b.baylime")
    assert (tmp_path / "b.baylime").read_bytes() == (tmp_path / "new" / "a.baylime").read_bytes()


def test_a_version_1_file_opens():
    result = bl.load(Path(__file__).parent / "data" / "version_1.baylime")
    assert (result.label, result.settings.n_samples, result.top(1)[0].segment) == ("red", 64, 5)
    assert float(result.refit().weights[5]) == pytest.approx(0.76, abs=0.01)


def test_damage_anywhere_is_detected(saved):
    good = saved.read_bytes()
    for at in range(0, len(good), 97):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            saved.write_bytes(bad)
            with pytest.raises(ValueError, match=r"damaged|newer"):
                bl.load(saved)


def test_newer_foreign_and_missing_files_are_named(saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(storage, "FORMAT_VERSION", 99)
        bl.load(saved).save(saved)
    with pytest.raises(ValueError, match="version 99 is newer"):
        bl.load(saved)
    safetensors.torch.save_file({"weight": torch.ones(1)}, saved)
    with pytest.raises(ValueError, match=r"not a \.baylime file"):
        bl.load(saved)
    with pytest.raises(ValueError, match="no such file"):
        bl.load(saved.with_name("other"))


def test_a_failed_write_keeps_the_old_file(saved, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space.*red\.baylime"):
        bl.load(saved).refit(None).save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_file_name_that_is_not_utf_8(saved):
    odd = saved.rename(saved.with_name(os.fsdecode(b"caf\xe9.baylime")))
    assert bl.load(odd).label == "red"
