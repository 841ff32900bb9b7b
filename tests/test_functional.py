"""Batches and gradients in `functional`."""

import pytest
import torch
from torch import func
from torch.autograd import gradcheck, gradgradcheck

import rbf_torch
from rbf_torch import KMeans, RBFInterpolator, functional
from tests import reference
from tests.reference import assert_close


def make_leaves(*shapes, device):
    return [torch.randn(s, dtype=torch.float64, device=device, requires_grad=True) for s in shapes]


def solve_by_pinv(a, b, ridge):
    root = (
        (ridge * torch.ones_like(a[..., 0, 0])).sqrt()[..., None].expand(*a.shape[:-2], a.shape[-1])
    )
    return torch.linalg.pinv(torch.cat([a, root.diag_embed()], -2))[..., : a.shape[-2]] @ b


def compile_function(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("shape", [(9, 4), (4, 4), (3, 7)], ids=str)
def test_lstsq_has_exact_derivatives(shape, device):
    a, b = make_leaves((2, *shape), (shape[0], 2), device=device)
    ridge = torch.tensor([0.1, 2.0], dtype=torch.float64, device=device, requires_grad=True)

    def solve(a, b, ridge=0.0):
        return functional.lstsq(a, b, ridge=ridge)

    assert_close(solve(a, b, ridge), solve_by_pinv(a, b, ridge), 1e-12)
    for inputs in ((a, b, ridge), (a, b)):
        assert gradcheck(solve, inputs, fast_mode=True, check_batched_grad=True)
        assert gradgradcheck(solve, inputs, fast_mode=True)


@pytest.mark.parametrize("shape", [(9, 5), (4, 7)], ids=str)
def test_lstsq_is_differentiable_at_a_constant_deficient_rank(shape, device):
    inputs = make_leaves((2, shape[0], 2), (2, shape[1]), (2, shape[0], 3), device=device)

    def solve(left, right, b):
        return functional.lstsq(left @ right, b)

    assert_close(solve(*inputs), torch.linalg.pinv(inputs[0] @ inputs[1]) @ inputs[2], 1e-10)
    assert gradcheck(solve, inputs, fast_mode=True) and gradgradcheck(solve, inputs, fast_mode=True)


def test_lstsq_handles_each_problem_by_its_own_condition(dtype, device):
    a, b = (
        torch.randn(4, 30, 6, dtype=dtype, device=device),
        torch.randn(4, 30, 2).to(device, dtype),
    )
    a[1, :, 1], a[2], a[3, :, 0] = a[1, :, 0], 0, a[3, :, 0] * 1e3
    results = []
    for solve in (functional.lstsq, lambda a, b: torch.linalg.pinv(a.double()) @ b.double()):
        weight = solve(a.requires_grad_(), b.requires_grad_())
        results.append((weight, *torch.autograd.grad(weight.sin().sum(), (a, b))))
    for actual, expected in zip(*results):
        assert_close(actual, expected, 1e-5 if dtype == torch.float32 else 1e-9)


@pytest.mark.parametrize("shape", [(9, 4), (3, 7)], ids=str)
def test_lstsq_under_vmap_compile_and_autocast(shape, device):
    a, b = (torch.randn(3, *s, device=device).requires_grad_() for s in (shape, (shape[0], 2)))
    ridge = torch.tensor(0.5, device=device, requires_grad=True)

    def solve(a, b, ridge):
        return functional.lstsq(a, b, ridge=ridge)

    batched, results = func.vmap(solve, (0, 0, None)), []
    for call in (
        solve_by_pinv,
        batched,
        compile_function(solve),
        torch.autocast(device.type)(solve),
    ):
        weight = call(a, b, ridge)
        results.append((weight, *torch.autograd.grad(weight.square().sum(), (a, b, ridge))))
        for actual, expected in zip(results[-1], results[0]):
            assert_close(actual, expected, 1e-4)
    per_problem = func.vmap(func.grad(lambda a, b: solve(a, b, 0.5).square().sum()))(a, b)
    assert_close(per_problem, results[0][1], 1e-4)


def test_lstsq_solves_half_precision_values_exactly():
    a, b = (torch.randn(100, 64).relu() + 1).bfloat16(), torch.randn(100, 5)
    assert_close(
        functional.lstsq(a, b, ridge=0.1), solve_by_pinv(a.double(), b.double(), 0.1), 1e-6
    )


def test_lstsq_refuses_forward_mode():
    a, b = torch.randn(9, 4), torch.randn(9, 2)
    with torch.no_grad(), pytest.raises(NotImplementedError, match="jvp"):
        func.jvp(lambda b: functional.lstsq(a, b), (b,), (b,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_interpolator_keeps_no_graph_where_gradients_are_disabled(mode):
    points, x = torch.rand(9, 2, requires_grad=True), torch.rand(4, 2, requires_grad=True)
    with mode():
        interpolator = RBFInterpolator(points, torch.randn(9))
    interpolator(x).sum().backward()
    assert points.grad is None and x.grad.isfinite().all()


def test_lstsq_selects_a_ridge_for_each_problem():
    a, b = torch.randn(2, 40, 5).requires_grad_(), torch.randn(2, 40)
    weight = functional.lstsq(a, b, ridge="auto")
    assert torch.equal(weight[1], functional.lstsq(a[1], b[1], ridge="auto"))
    assert torch.autograd.grad(weight.sum(), a)[0].isfinite().all()


@pytest.mark.parametrize("sigma_shape", [(), (5,), (1, 4), (5, 4), (3, 5), (3, 1, 4), (3, 5, 4)])
@pytest.mark.parametrize("row_count", [7, 700])
def test_each_problem_has_its_own_centers(sigma_shape, row_count, device):
    x, centers, weight, bias = make_leaves(
        (3, 2, row_count, 4), (3, 5, 4), (3, 2, 5), (3, 2), device=device
    )
    sigma = (torch.rand(sigma_shape).to(x) + 1).requires_grad_()
    widths = sigma[..., None] if sigma_shape in ((5,), (3, 5)) else sigma
    phi = torch.stack([*map(reference.activations, x, centers, widths.expand(3, 5, 4))])
    with rbf_torch.tile_budget(2**14):
        pairs = [
            (functional.rbf(x, centers, sigma), phi),
            (functional.rbf(x, centers, sigma, log_output=True), phi.log()),
            (functional.rbf(x, centers, sigma, basis=reference.BASES["gaussian"]), phi),
            (functional.rbf_linear(x, centers, sigma, weight[0]), phi @ weight[0].T),
            (
                functional.rbf_linear(x, centers, sigma, weight, bias),
                phi @ weight.mT[:, None] + bias[:, None, None],
            ),
        ]
        leaves = x, centers, sigma, weight, bias
        for outputs in pairs:
            assert_close(*outputs, 1e-10)
            options = {"retain_graph": True, "materialize_grads": True}
            gradients = (torch.autograd.grad(out.sin().sum(), leaves, **options) for out in outputs)
            for actual, expected in zip(*gradients):
                assert_close(actual, expected, 1e-8)


def test_batched_kmeans_centers_are_accepted(device):
    x = torch.randn(3, 200, 6, device=device) + 1e4 * torch.arange(3, device=device)[:, None, None]
    model = KMeans(8, batched=True, seed=0).fit(x)
    assert torch.equal(functional.nearest(x, model.centers).indices, model.labels)
    expected = torch.exp(-reference.squared_distances(x, model.centers) / 8)
    for call in (
        functional.rbf,
        compile_function(functional.rbf),
        func.vmap(functional.rbf, (0, 0, None)),
    ):
        assert_close(call(x, model.centers, 2.0), expected, 1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
def test_nearest_has_gradients_and_traces(metric, device):
    x, centers = make_leaves((2, 9, 3), (2, 4, 3), device=device)

    def search(x, centers):
        return tuple(functional.nearest(x, centers, metric=metric))

    expected = search(x.detach(), centers.detach())
    for call in (search, func.vmap(search), compile_function(search)):
        indices, distances = call(x, centers)
        assert torch.equal(indices, expected[0]) and distances.requires_grad
        assert_close(distances, expected[1], 1e-12)
    for check in (gradcheck, gradgradcheck):
        assert check(lambda *inputs: search(*inputs)[1], (x, centers), fast_mode=True)
    on_centers = torch.cat([centers.detach(), torch.zeros_like(centers)], 1).requires_grad_()
    gradients = torch.autograd.grad(search(on_centers, centers)[1].sum(), (on_centers, centers))
    assert all(gradient.abs().max() < 100 for gradient in gradients)


@pytest.mark.parametrize("basis", ["gaussian", "thin_plate", "multiquadric"])
@pytest.mark.parametrize("smoothing_shape", [(), (8,)], ids=str)
def test_interpolator_is_differentiable_in_every_argument(basis, smoothing_shape, device):
    points, values, x = make_leaves((7, 2), (8, 2), (5, 2), device=device)
    sigma, smoothing = ((torch.rand(s).to(x) + 0.5).requires_grad_() for s in ((), smoothing_shape))

    def interpolate(points, values, sigma, smoothing, x):
        repeated = torch.cat([points, points[:1]])
        return RBFInterpolator(repeated, values, basis=basis, sigma=sigma, smoothing=smoothing)(x)

    assert gradcheck(interpolate, (points, values, sigma, smoothing, x), fast_mode=True)
    zero = torch.zeros_like(smoothing, requires_grad=True)
    (gradient,) = torch.autograd.grad(interpolate(points, values, sigma, zero, x).sum(), zero)
    ends = [interpolate(points, values, sigma, zero + step, x).sum() for step in (0, 1e-9)]
    assert_close(gradient.sum(), (ends[1] - ends[0]) / 1e-9, 1e-3)


X, CENTERS = torch.ones(3, 7, 3), torch.ones(3, 3, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: functional.rbf(X[:2], CENTERS), r"x: expected shape \(3, rows, 3\).*\(2, 7, 3\)"),
        (lambda: functional.nearest(X[0], CENTERS), r"x: expected shape \(3, rows, 3\).*\(7, 3\)"),
        (lambda: functional.rbf(X, CENTERS[None]), r"centers.*\(1, 3, 3, 3\)"),
        (lambda: functional.rbf(X, CENTERS, X[0, :3]), r"sigma.*\(3, 3, 1\) or \(1, 3, 3\)"),
        (lambda: functional.rbf(X, CENTERS, X), r"sigma.*received \(3, 7, 3\)"),
        (lambda: functional.rbf_linear(X, CENTERS, 1.0, X[:2]), r"weight.*\(3, outputs, 3\)"),
        (lambda: functional.rbf_linear(X, CENTERS, 1.0, X, X[0]), r"bias.*\(3, 7\), received"),
        (lambda: functional.lstsq(X, X, ridge=torch.ones(2)), r"ridge.*\(3,\), received \(2,\)"),
        (lambda: functional.lstsq(X[0], X[0], ridge=torch.ones(3)), r"ridge.*\(\), received"),
        (lambda: functional.lstsq(X, X, ridge=-torch.ones(3)), "ridge.*received -1"),
    ],
)
def test_invalid_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
