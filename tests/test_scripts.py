"""The example scripts run, and print the right results."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot as plt

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def printed(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        return capsys.readouterr().out

    return printed


def errors(text):
    return [float(value) for value in re.findall(r"error.*: (\S+)$", text, re.MULTILINE)]


def test_worked_examples(run, tmp_path):
    plt.switch_backend("agg")
    text = run("worked_examples.py", "--output", "new/pictures")
    computed, right = (re.findall(rf"  {name} +(.*)", text) for name in ("computed", "right"))
    assert computed == right
    assert [line.split()[0] for line in computed] == [
        *("-3083.3", "-70.5912", "0.5883", "0.5800", "0.1750", "-69.6812")
    ]
    assert text.count("signs that match: 10 of 10") == 2
    pictures = {path.stem: plt.imread(path) for path in (tmp_path / "new/pictures").iterdir()}
    assert set(pictures) == {"bumps", "curve", "boundaries", "paths", "unfolding", "overview"}
    assert all(picture[..., :3].std() > 0.05 for picture in pictures.values())


def test_poisson(run):
    (error,) = errors(run("poisson.py"))
    assert error < 2e-3


def test_distance_expansion(run):
    energy, potential = errors(run("distance_expansion.py"))
    assert energy < 0.03
    assert potential < 0.1


def test_few_shot_head(run):
    before, after = errors(run("few_shot_head.py"))
    assert before > 0.3 and after < 0.05


def test_signed_distance(run):
    first, *_, last = errors(text := run("signed_distance.py"))
    assert last < first / 2 and "with 32 centres" in text


def test_vector_quantizer(run):
    (error,) = errors(text := run("vector_quantizer.py"))
    assert error < 0.4 and int(re.search(r"in use: (\d+)", text)[1]) >= 60
