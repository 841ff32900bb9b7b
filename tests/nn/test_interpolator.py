import numpy as np
import pytest
import torch
from scipy import interpolate

from rbf_torch import RBFInterpolator
from rbf_torch.nn.interpolator import MIN_FLOAT32_ROWS, POWERS
from tests.reference import BASES, assert_close

# Our basis, SciPy's kernel, and epsilon · σ.
SHARED = [
    ("thin_plate", "thin_plate_spline", 1),
    ("linear", "linear", 1),
    ("cubic", "cubic", 1),
    ("quintic", "quintic", 1),
    ("multiquadric", "multiquadric", 1),
    ("inverse_multiquadric", "inverse_multiquadric", 1),
    ("inverse_quadratic", "inverse_quadratic", 1),
    ("gaussian", "gaussian", 0.5**0.5),
]


def scattered(count, features=3, device="cpu"):
    x = 5 * torch.rand(count, features, dtype=torch.float64, device=device)
    return x, torch.stack([x.sum(1).sin(), x[:, 0] ** 2], 1)


@pytest.mark.parametrize(("basis", "kernel", "factor"), SHARED)
@pytest.mark.parametrize("smoothing", [0.0, 0.3, np.linspace(0, 1, 120)], ids=["0", "0.3", "each"])
@pytest.mark.parametrize("degree", [None, 2])
def test_agrees_with_scipy(basis, kernel, factor, smoothing, degree, device):
    (x, y), queries = scattered(120), scattered(400)[0]
    options = {"smoothing": smoothing, "degree": degree}
    ours = RBFInterpolator(x.to(device), y, basis=basis, sigma=0.7, **options)
    theirs = interpolate.RBFInterpolator(
        x.numpy(), y.numpy(), kernel=kernel, epsilon=factor / 0.7, **options
    )
    queries = torch.cat([queries, x])
    assert_close(ours(queries.to(device)), theirs(queries.numpy()), 1e-9)


def test_defaults_are_scipys_in_any_units():
    (x, y), queries = scattered(200, 2), scattered(50, 2)[0]
    expected = interpolate.RBFInterpolator(x.numpy(), y.numpy(), smoothing=0.1)(queries.numpy())
    assert_close(RBFInterpolator(x, y, smoothing=0.1)(queries), expected, 1e-9)
    in_metres = RBFInterpolator(1e4 * x + 4e6, y, smoothing=0.1 * 1e8)
    assert_close(in_metres(1e4 * queries + 4e6), expected, 1e-9)


@pytest.mark.parametrize("basis", BASES)
def test_every_basis_passes_through_the_values(basis, dtype, device):
    x, y = (part.to(dtype) for part in scattered(300, 2, device))
    out = RBFInterpolator(x, y, basis=basis)(x.view(3, 100, 2))
    assert out.dtype == dtype
    assert_close(out, y.view(3, 100, 2), 1e-4 if dtype == torch.float32 else 1e-7)


def test_gradients_in_the_queries_and_the_values(device):
    (x, y), queries = scattered(12, 2, device), scattered(4, 2, device)[0]
    inputs = y.requires_grad_(), queries.requires_grad_()
    assert torch.autograd.gradcheck(lambda values, at: RBFInterpolator(x, values)(at), inputs)


def test_repeated_points_count_once():
    x, y = scattered(30)
    twice, other = torch.cat([x, x[:1]]), torch.cat([y, y[:1] + 2])
    assert_close(RBFInterpolator(twice, other)(x[0]), y[0] + 1, 1e-9)
    expected = interpolate.RBFInterpolator(twice.numpy(), other.numpy(), smoothing=0.5)(x.numpy())
    assert_close(RBFInterpolator(twice, other, smoothing=0.5)(x), expected, 1e-9)


def test_a_constant_coordinate_changes_nothing():
    (x, y), queries = scattered(40, 2), scattered(9, 2)[0]
    x3, queries3 = (torch.nn.functional.pad(part, (0, 1), value=0.1) for part in (x, queries))
    assert_close(RBFInterpolator(x3, y)(queries3), RBFInterpolator(x, y)(queries), 1e-9)


@pytest.mark.parametrize("basis", sorted(BASES.keys() - POWERS.keys()))
@pytest.mark.parametrize(("point_count", "feature_count"), [(200, 1), (400, 2)])
def test_default_width_interpolates_a_smooth_function(basis, point_count, feature_count, device):
    x = 4000 * torch.rand(point_count, feature_count, dtype=torch.float64, device=device)
    queries = 400 + 3200 * torch.rand(300, feature_count, dtype=torch.float64, device=device)
    interpolator = RBFInterpolator(x, (x / 800).sin().sum(1), basis=basis)
    tolerance = 3e-2 if basis == "laplacian" else 3e-3  # A cusp converges at first order.
    assert_close(interpolator(queries)[:, 0], (queries / 800).sin().sum(1), tolerance)


@pytest.mark.parametrize("case", ["rounded_values", "dense_cluster", "far_point"])
def test_default_gaussian_width_handles_uneven_data(case):
    x, queries = torch.rand(300, 1).double(), torch.linspace(0.1, 0.9, 200).double()[:, None]
    if case == "dense_cluster":
        x[30:] = 0.5 + 1e-3 * torch.randn(270, 1).double()
    elif case == "far_point":
        x[0] = 300.0
    y = (5 * x).sin().round(decimals=4 if case == "rounded_values" else 15)
    assert_close(RBFInterpolator(x, y, basis="gaussian")(queries), (5 * queries).sin(), 3e-3)


@pytest.mark.parametrize("basis", ["thin_plate", "linear", "matern32"])
def test_gradients_in_the_points(basis, device):
    (x, y), queries = scattered(10, 2, device), scattered(4, 2, device)[0]

    def interpolate_queries(points):
        repeated = torch.cat([points, points[:2]])
        return RBFInterpolator(repeated, torch.cat([y, y[:2]]), basis=basis, smoothing=0.01)(
            queries
        )

    assert torch.autograd.gradcheck(interpolate_queries, x.requires_grad_())


def test_repeated_points_count_once_for_memory():
    x, y = scattered(300)
    assert_close(RBFInterpolator(x.repeat(1000, 1), y.repeat(1000, 1))(x), y, 1e-8)


@pytest.mark.parametrize("offset", [0.0, 100.0])
@pytest.mark.parametrize("is_tilted", [False, True])
def test_queries_off_the_plane_of_the_points_are_refused(is_tilted, offset, dtype):
    axes = torch.linalg.qr(torch.randn(3, 3) if is_tilted else torch.eye(3)).Q.double()
    x, queries = (
        (torch.rand(count, 2).double() @ axes[:2] + offset).to(dtype) for count in (30, 200)
    )
    deform = RBFInterpolator(x, 2 * x)
    assert_close(deform(queries), 2 * queries, 1e-5)
    queries[7] += 0.01 * axes[2]
    with pytest.raises(ValueError, match=r"in the plane.*row 7.*Add a point off that plane"):
        deform(queries)
    # A transform or an accelerator cannot raise on a value.
    assert torch.vmap(deform)(queries).isnan().all(1).nonzero().tolist() == [[7]]
    x = torch.cat([x, queries[7:8] + axes[2].to(dtype)])
    assert_close(RBFInterpolator(x, 2 * x)(queries), 2 * queries, 1e-5)


@pytest.mark.parametrize("query_count", [50, MIN_FLOAT32_ROWS])
def test_state_written_in_place_is_evaluated_accurately(query_count):
    (x, y), queries = scattered(60, 2), scattered(query_count, 2)[0].float()
    interpolator, wide = (
        RBFInterpolator(x.float(), y, basis="gaussian", sigma=sigma) for sigma in (0.1, 2.0)
    )
    interpolator(queries)
    for name, tensor in wide.state_dict().items():
        interpolator.get_buffer(name).data.copy_(tensor)
    expected = interpolate.RBFInterpolator(
        x.float().numpy(), y.numpy(), kernel="gaussian", epsilon=0.5**0.5 / 2
    )
    assert_close(interpolator(queries), expected(queries.numpy()), 1e-4)


def test_errors():
    x, y = scattered(40)
    with pytest.raises(ValueError, match="at least 10 distinct points"):
        RBFInterpolator(x[:5], y[:5], basis="quintic")
    with pytest.raises(ValueError, match="Add smoothing"):
        RBFInterpolator(x, torch.randn(40), basis="gaussian", sigma=1e4)
    with pytest.raises(ValueError, match=r"values: expected shape \(40,\)"):
        RBFInterpolator(x, y[:3])
    with pytest.raises(MemoryError, match="Interpolating 1,000,000 points"):
        RBFInterpolator(torch.rand(10**6, 1), torch.rand(10**6))
