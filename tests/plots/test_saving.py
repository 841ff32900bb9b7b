import importlib
import sys

import pytest
from matplotlib import pyplot as plt
from matplotlib.figure import Figure

from rbf_torch import plots


@pytest.mark.parametrize(
    ("name", "start"), [("a.png", b"\x89PNG"), ("a.PDF", b"%PDF"), ("a.svg", b"<?xml")]
)
def test_save_writes_the_suffix_format_and_closes(tmp_path, name, start):
    plots.save(plt.subplots(1, 2)[1], tmp_path / name)
    assert [path.read_bytes()[: len(start)] for path in tmp_path.iterdir()] == [start]
    assert plt.get_fignums() == []


def test_given_axes_are_drawn_on_even_in_a_subfigure_outside_pyplot(tmp_path):
    ax = Figure().subfigures(1, 2)[0].subplots()
    assert plots.confusion_matrix([0, 1], [0, 1], ax=ax) is ax
    assert plt.get_fignums() == []
    plots.save(ax, tmp_path / "a.png")
    assert plt.imread(tmp_path / "a.png").std() > 0


def test_a_failed_save_keeps_the_old_file_and_the_figure(tmp_path):
    path, ax = tmp_path / "a.svg", plt.subplots()[1]
    path.write_text("old")
    ax.set_title(r"$\nonsense$")
    with pytest.raises(ValueError, match="nonsense"):
        plots.save(ax, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
    assert plt.fignum_exists(ax.figure.number)


@pytest.mark.parametrize("name", ["picture", "model.ckpt"])
def test_a_path_that_is_no_picture_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="suffix"):
        plots.save(plt.subplots()[1], tmp_path / name)
    assert list(tmp_path.iterdir()) == []


def test_axes_of_two_figures_are_refused(tmp_path):
    with pytest.raises(ValueError, match="one figure"):
        plots.save([plt.subplots()[1], plt.subplots()[1]], tmp_path / "a.png")


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    monkeypatch.delitem(sys.modules, "rbf_torch.plots")
    with pytest.raises(ImportError, match=r'pip install "\.\[plots\]"'):
        importlib.import_module("rbf_torch.plots")


@pytest.mark.filterwarnings("error:Glyph")
def test_a_character_that_the_font_lacks_is_drawn_with_another_font(tmp_path):
    # DejaVu Sans lacks this hiragana, and the STIX font that matplotlib ships has it.
    ax = plots.confusion_matrix(["の", "a"], ["の", "a"])
    plots.save(ax, tmp_path / "a.png")
    assert max(len(label.get_fontfamily()) for label in ax.get_xticklabels()) == 2
