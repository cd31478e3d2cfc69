"""What the released commit stored must open, and go on as it did there. See README.md."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import sequels

from backends import assert_close, backend

HERE = Path(__file__).parent
each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


@pytest.fixture(autouse=True)
def among_the_files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(HERE / "files", tmp_path / "files", copy_function=shutil.copyfile))


def assert_as_released(found, name):
    with np.load(HERE / "expected" / f"{name}.npz") as expected:
        assert found.keys() == set(expected)
        for key, values in expected.items():
            if values.dtype.kind == "i":
                np.testing.assert_array_equal(found[key], values, key)
            else:
                assert_close(found[key], values, "any-f32", key)


@pytest.mark.parametrize("run", sequels.RUNS)
def test_a_run_resumes(run, monkeypatch, capsys):
    monkeypatch.setenv("MAMBA_RT_CACHE", "cache")
    assert_as_released(sequels.resume(run), run)
    assert "resuming from step 3\n" in capsys.readouterr().out


def test_a_token_file_is_read_in_place_of_the_text(monkeypatch):
    """Its name depends on where the text lies. So it replaces the file of another text, which could not resume."""
    monkeypatch.setenv("MAMBA_RT_CACHE", "cache")
    Path("book.txt").write_text("Another text. " * 99)
    sequels.train("tiny.yaml out=other data.path=book.txt")
    (cached,) = Path("cache/tokens").glob("*-*")
    shutil.copyfile("book.tokens", cached)
    assert_as_released(sequels.resume("text-run"), "text-run")


@each_device
@pytest.mark.parametrize("state", sequels.STATES)
def test_a_state_goes_on_with_its_model(state, device):
    backend(f"{device}-f32")
    assert_as_released(sequels.continue_state(state, device), state)


@each_device
def test_a_backbone_goes_on_from_its_state_and_learns(device):
    backend(f"{device}-f32")
    assert_as_released(sequels.continue_backbone(device), "backbone")
