from itertools import pairwise

import numpy as np
import pytest
import torch
from sklearn import metrics

from rbf_torch import plots
from tests.plots.drawn import AWKWARD, dots, legend, places, shows_as_written, written


def test_predictions_go_up_and_targets_across(device):
    predicted = torch.tensor([[1.5], [2.0], [9.0]], device=device, dtype=torch.bfloat16)
    ax = plots.predicted_vs_actual([1, 2, 3], predicted.requires_grad_())
    assert places(dots(ax)).tolist() == [[1, 1.5], [2, 2], [3, 9]]
    assert np.array_equal(*ax.lines[0].get_data())
    assert ax.get_xlim() == ax.get_ylim()


def test_each_output_has_its_colour():
    ax = plots.predicted_vs_actual([[1, 10], [2, 20]], [[1, 11], [3, 19]])
    assert places(dots(ax)).tolist() == [[1, 1], [10, 11], [2, 3], [20, 19]]
    assert (
        np.unique(dots(ax).get_facecolors(), axis=0, return_inverse=True)[1].tolist() == [0, 1] * 2
    )
    assert legend(ax) == ["output 0", "output 1"]


def test_sampling_keeps_the_worst_prediction():
    actual = np.linspace(0, 1, 100_000)
    predicted = actual.copy()
    predicted[31_415] = 0.9
    points = places(dots(plots.predicted_vs_actual(actual, predicted)))
    assert len(points) < 5010
    assert [actual[31_415], 0.9] in points.tolist()


@pytest.mark.parametrize("count", [2, 10, 100])
def test_confusion_agrees_with_scikit_learn_and_no_names_overlap(count):
    actual = torch.arange(20 * count) % count
    predicted = torch.where(torch.rand(len(actual)) < 0.1, actual.flip(0), actual)
    ax = plots.confusion_matrix(actual, predicted.numpy(), [f"class {i}" for i in range(count)])
    expected = metrics.confusion_matrix(actual, predicted)
    assert written(ax) == {(c, r): str(expected[r, c]) for r, c in np.argwhere(expected)}
    assert np.allclose(ax.images[0].get_array(), expected / 20)
    ax.figure.draw_without_rendering()
    for names in (ax.get_xticklabels(), ax.get_yticklabels()):
        boxes = [name.get_window_extent() for name in names]
        assert len(boxes) == count
        assert not any(a.overlaps(b) for a, b in pairwise(boxes))


@pytest.mark.parametrize(
    ("actual", "predicted", "class_names", "names", "cells"),
    [
        ([10, 9], [10, 2], None, ["2", "9", "10"], [(0, 1), (2, 2)]),
        ([0, 2], [2, 2], ["a", "b", "c"], ["a", "b", "c"], [(2, 0), (2, 2)]),
        (["a", "b"], ["b", "b"], ["b", "a"], ["b", "a"], [(0, 0), (0, 1)]),
        ([-1, 1], [1.0, 1.0], ["no", "yes"], ["no", "yes"], [(1, 0), (1, 1)]),
    ],
)
def test_classes_meet_their_names(actual, predicted, class_names, names, cells):
    ax = plots.confusion_matrix(actual, predicted, class_names)
    assert [name.get_text() for name in ax.get_yticklabels()] == names
    assert sorted(written(ax)) == cells


def test_class_names_show_as_written():
    ax = plots.confusion_matrix(AWKWARD, AWKWARD)
    assert shows_as_written(ax, ax.get_xticklabels() + ax.get_yticklabels(), AWKWARD * 2)


@pytest.mark.parametrize(
    ("draw", "arguments", "message"),
    [
        (plots.predicted_vs_actual, ([1, 2], [1]), "like actual"),
        (plots.predicted_vs_actual, ([1, 2], [1, np.inf]), "predicted: expected finite"),
        (plots.confusion_matrix, ([1, 2], [1]), "2 rows"),
        (plots.confusion_matrix, ([], []), "at least one row"),
        (plots.confusion_matrix, ([1, 5, 9], [1, 5, 9], ["a", "b"]), "class_names"),
        (plots.confusion_matrix, (np.arange(2000) / 7, np.zeros(2000)), "not measurements"),
    ],
)
def test_bad_input_is_refused(draw, arguments, message):
    with pytest.raises(ValueError, match=message):
        draw(*arguments)
