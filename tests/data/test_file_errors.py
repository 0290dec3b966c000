"""Paths that the system refuses, and samples that change during a run."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
from nets import command, plain_net, write_images

import quantkit
from quantkit import QuantkitError
from quantkit.data.index import Indexer
from quantkit.data.inputs import Input
from quantkit.data.listing import read_entries
from quantkit.recipe import Preprocessing
from quantkit.run.destination import check_destination, check_export_destination

CAUSES = {
    "loop": "symbolic links",
    "loop/inside": "symbolic links",
    "n" * 300: "too long",
    "a\0b": "cannot be a file's name",
}


def only_sample(name):
    model_input = Input("x", np.dtype("f"), (1, 3, 12, 12), Preprocessing())
    return Indexer([model_input], Path()).index(Path(name))[0]


@pytest.mark.parametrize("path", CAUSES, ids=range(len(CAUSES)))
@pytest.mark.parametrize("option", ["model", "out", "dataset", "recipe", "labels"])
def test_a_path_that_cannot_be_examined_is_refused(option, path):
    write_images()
    Path("loop").symlink_to("loop")
    options = {"model": plain_net().save(), "dataset": "img", "task": "segmentation", option: path}
    with pytest.raises(QuantkitError, match=CAUSES[path]):
        quantkit.calibrate(effort="fast", **options)


@pytest.mark.parametrize("path", CAUSES, ids=range(len(CAUSES)))
@pytest.mark.parametrize("use", [quantkit.gate, quantkit.inspect, check_export_destination])
def test_the_other_commands_refuse_such_a_path_too(use, path):
    Path("loop").symlink_to("loop")
    with pytest.raises(QuantkitError, match=CAUSES[path]):
        use(Path(path))


@pytest.mark.parametrize("check", [check_destination, check_export_destination])
def test_a_folder_that_cannot_be_listed_is_refused(check, monkeypatch):
    def deny(path):  # Real permissions would not stop root.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    Path("out").mkdir()
    monkeypatch.setattr(Path, "iterdir", deny)
    with pytest.raises(QuantkitError, match="out: Permission denied"):
        check(Path("out"))


def test_the_command_line_gives_one_message_for_any_path_that_the_system_refuses():
    done = command("gate", "n" * 300)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "too long" in done.stderr


@pytest.mark.parametrize("use", ["load", "digest", "placement", "thumbnail"])
def test_an_image_that_vanishes_is_named(use):
    write_images(count=1)
    sample = only_sample("dataset.txt")
    Path("img/0.png").unlink()
    with pytest.raises(QuantkitError, match=r"dataset\.txt:1: .*No such file"):
        getattr(sample, use)()


@pytest.mark.parametrize("use", ["load", "digest"])
def test_an_array_that_changes_its_size_is_named(use):
    np.save("a.npy", np.zeros((2, 3, 12, 12)))
    sample = only_sample("a.npy")
    np.save("a.npy", np.zeros(5))
    with pytest.raises(QuantkitError, match=r"a\.npy\[0\]: it has changed"):
        getattr(sample, use)()


def test_a_sample_that_vanishes_during_a_run_is_named():
    def load(path):
        Path("img/3.png").unlink(missing_ok=True)
        return np.ones((1, 3, 12, 12))

    write_images()
    with pytest.raises(QuantkitError, match=r"3\.png: No such file"):
        quantkit.calibrate(plain_net().save(), "img", preprocess=load, effort="fast")


def test_a_broken_link_in_a_folder_is_a_bad_sample():
    write_images(count=2)
    Path("img/2.png").symlink_to("gone.png")
    with pytest.raises(QuantkitError, match=r"2\.png: cannot be read"):
        plain_net().calibrate(feeds="img")
    [skipped] = plain_net().calibrate(feeds="img", skip_bad_samples=True).report.skipped_samples
    assert "2.png" in skipped


def test_a_subfolder_that_cannot_be_read_is_a_bad_sample(monkeypatch):
    write_images(count=1)
    Path("img/night").mkdir()

    def scandir(path, scandir=os.scandir):
        if Path(path).name == "night":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scandir)
    assert "night: cannot be read" in list(read_entries(Path("img"), ["x"]))[1].error
