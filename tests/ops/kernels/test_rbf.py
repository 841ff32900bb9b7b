"""The kernels for activations, readouts and gradients, against float64."""

import pytest
import torch

import rbf_torch
from rbf_torch import RBFLayer, RBFNetwork, functional
from rbf_torch.basis_functions import BASES
from rbf_torch.ops.dispatch import backend, is_interpreted
from rbf_torch.ops.kernels.rbf.design_matrix import DesignMatrix
from rbf_torch.ops.precision import MAX_FLOAT32_SPREAD
from rbf_torch.ops.rbf.parameters import RBFParameters
from tests import reference
from tests.reference import assert_close

# The interpreter computes with NumPy, which warns of the NaN that some tests pass through.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SIGMA_SHAPES = {"layer": (1, 1), "center": (-1, 1), "feature": (1, -1), "both": (-1, -1)}


def make_inputs(
    device, n=29, d=5, m=21, t=None, per="center", dtype=torch.float32, offset=3, gap=0
):
    """With a large `gap` between two groups of points, u has to come from differences."""
    x, centers = (reference.far_groups(count, d, gap) + offset for count in (n, m))
    shape = [size if kind < 0 else 1 for kind, size in zip(SIGMA_SHAPES[per], (m, d))]
    tensors = [x, centers, (1.5 + torch.rand(shape)) * d**0.5]
    tensors += [] if t is None else [torch.randn(t, m)]
    return [tensor.to(device, dtype).requires_grad_() for tensor in tensors]


def assert_matches(tensors, tolerance=3e-5, **options):
    """The output and every requested gradient of `rbf`, or of `rbf_linear` given a weight."""
    out = (functional.rbf if len(tensors) == 3 else functional.rbf_linear)(*tensors, **options)
    wide = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in tensors]
    expected = reference.activations(*wide[:3], **options)
    expected = expected if len(wide) == 3 else expected @ wide[3].T
    assert_close(out, expected, tolerance)
    grad = torch.randn_like(out)
    # The backward pass follows the forward pass, whatever has been chosen since.
    with backend("torch"):
        out.backward(grad)
    expected.backward(grad.double())
    for tensor, exact in zip(tensors, wide):
        if tensor.requires_grad:
            assert_close(tensor.grad, exact.grad, 4 * tolerance)


@pytest.mark.parametrize("basis", reference.BASES)
def test_every_basis(device, launches, basis):
    assert_matches(make_inputs(device), basis=basis)
    assert_matches(make_inputs(device, t=1), basis=basis)
    assert_matches(make_inputs(device, gap=1e4), basis=basis)
    assert len(launches) == 4 + 5 + 4


@pytest.mark.parametrize("basis", ["gaussian", "laplacian", "matern52", "wendland", "cubic"])
def test_normalized(device, basis):
    assert_matches(make_inputs(device, m=70), basis=basis, normalize=True)
    assert_matches(make_inputs(device, m=70, t=2), basis=basis, normalize=True)


@pytest.mark.parametrize("per", SIGMA_SHAPES)
@pytest.mark.parametrize(("d", "gap"), [(5, 0), (5, 1e4), (67, 0)])
def test_every_form_of_width(device, per, d, gap):
    assert_matches(make_inputs(device, d=d, per=per, gap=gap))
    assert_matches(make_inputs(device, d=d, t=1, per=per, gap=gap))


@pytest.mark.parametrize(
    ("n", "d", "m", "t"),
    [(1, 1, 1, 1), (67, 16, 68, 3), (9, 64, 3, 70), (3, 387, 5, 2), (259, 33, 7, 17)],
)
def test_odd_shapes(device, n, d, m, t):
    assert_matches(make_inputs(device, n, d, m))
    assert_matches(make_inputs(device, n, d, m, t))


@pytest.mark.parametrize("per", ["center", "both"])
@pytest.mark.parametrize("unit", [1e-9, 1, 1e12])
def test_data_far_from_the_origin_in_any_units(device, unit, per):
    tensors = make_inputs(device, per=per, offset=1e5)
    assert_matches([(tensor.detach() * unit).requires_grad_() for tensor in tensors])


@pytest.mark.parametrize("factor", [1e-3, 1e6])
@pytest.mark.parametrize("per", ["center", "both"])
def test_widths_of_very_different_sizes(device, per, factor):
    x, centers, sigma = make_inputs(device, per=per)
    with torch.no_grad():
        sigma[3, 0] *= factor
        x[0] = centers[3] + sigma[3] / 4
    assert_matches([x, centers, sigma])


def test_a_power_basis_with_a_width_far_above_the_data(device):
    x, centers, sigma = make_inputs(device)
    assert_matches([x, centers, (sigma.detach() * 1e7).requires_grad_()], basis="linear")


def test_deep_rows_by_differences(device):
    assert_matches(make_inputs(device, n=5, d=131, m=4, gap=1e4))


@pytest.mark.parametrize("program_count", [1, 528])
def test_programs_that_iterate_over_several_blocks(device, launches, monkeypatch, program_count):
    monkeypatch.setattr("rbf_torch.ops.kernels.launcher.TARGET_PROGRAM_COUNT", program_count)
    monkeypatch.setattr("rbf_torch.ops.kernels.rbf.design_matrix.MIN_SUMMED_BLOCKS", 1)
    assert_matches(make_inputs(device, n=140, m=133))
    assert_matches(make_inputs(device, n=70, m=37, t=3))
    assert any(launch.grid[1] > 1 for launch in launches) == (program_count > 1)


def test_deep_rows_under_a_small_budget(device):
    with rbf_torch.tile_budget(2048):
        assert_matches(make_inputs(device, n=30, d=131), normalize=True)
        assert_matches(make_inputs(device, n=30, d=131, t=2), normalize=True)


@pytest.mark.parametrize("index", range(4))
def test_one_gradient_alone(device, index):
    tensors = make_inputs(device, t=1, per="feature")
    assert_matches([tensor.requires_grad_(i == index) for i, tensor in enumerate(tensors)])


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(device, half):
    for t in (None, 1):
        assert_matches(make_inputs(device, t=t, dtype=half, offset=40), torch.finfo(half).eps)


@pytest.mark.parametrize("row_dtype", [torch.float64, torch.int64], ids=str)
def test_rows_are_centered_before_they_are_cast(device, row_dtype):
    centers = torch.randn(9, 5, device=device) * 50 + 1e8
    x = (torch.randn(30, 5, device=device).double() * 50 + 1e8).to(row_dtype)
    assert_close(functional.rbf(x, centers, 99.0), reference.activations(x, centers, 99.0), 3e-5)


@pytest.mark.parametrize("per", ["layer", "center", "feature", "center_feature"])
def test_modules_with_logarithmic_widths(device, per):
    network, x = (
        RBFNetwork(5, 21, 2, sigma_per=per, device=device),
        torch.randn(29, 5, device=device),
    )
    with torch.no_grad():
        network.rbf.log_sigma += torch.rand_like(network.rbf.log_sigma)
    results = []
    for out in (network(x), reference.network_output(network, x)):
        results.append((out, *torch.autograd.grad(out.square().sum(), [*network.parameters()])))
    for actual, expected in zip(*results):
        assert_close(actual, expected, 3e-5)


@pytest.mark.parametrize(("per", "normalize"), [("center", False), ("feature", True)])
def test_each_problem_of_a_batch_is_computed_alone(device, per, normalize):
    problems = [make_inputs(device, t=2, per=per, gap=gap) for gap in (0, 1e4, 0)]
    x, centers, sigma, weight = (torch.stack(tensors).detach() for tensors in zip(*problems))
    design = DesignMatrix(x, RBFParameters(centers, sigma, BASES["gaussian"], normalize))
    activations, out = design.store_activations(), design.multiply(weight.mT)
    grad = torch.randn_like(out)
    gradients = design.compute_gradients(grad, weight.mT, out, (True,) * 3)
    gradients += (design.multiply_transposed(grad).mT,)
    for index, tensors in enumerate(problems):
        expected = reference.activations(*tensors[:3], normalize=normalize)
        assert_close(activations[index], expected, 3e-5)
        expected = expected @ tensors[3].double().T
        assert_close(out[index], expected, 3e-5)
        for actual, exact in zip(gradients, torch.autograd.grad(expected, tensors, grad[index])):
            assert_close(actual[index], exact, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"groups": 2},
        {"groups": 3, "sigma_per": "layer", "normalize": True},
        {"log_output": True},
        {"log_output": True, "basis": "matern52", "groups": 2, "normalize": True},
        {"log_output": True, "basis": "cubic"},
    ],
    ids=str,
)
def test_groups_and_logarithms(device, launches, options):
    network = RBFNetwork(6, 5, device=device, **options)
    x = torch.randn(9, 6, device=device, requires_grad=True)
    results = []
    for phi, out in (
        (network.rbf(x), network(x)),
        (reference.layer_output(network.rbf, x), reference.network_output(network, x)),
    ):
        loss = phi.sin().sum() + out.square().sum()
        results.append((phi, out, *torch.autograd.grad(loss, [x, *network.parameters()])))
    for actual, expected in zip(*results):
        assert_close(actual, expected, 3e-5)
    assert "compute_gradients" in {launch.name for launch in launches}


def test_the_narrowest_widths_that_the_product_is_trusted_with(device):
    centers = torch.randn(16, 5, device=device)
    radius = float((centers - centers.mean(0)).norm(dim=1).max())
    sigma = torch.full((16, 1), radius / (0.99 * MAX_FLOAT32_SPREAD) ** 0.5, device=device)
    x = centers + sigma * torch.randn_like(centers) / 2
    assert_matches([tensor.requires_grad_() for tensor in (x, centers, sigma)], 3e-4)


def test_widths_written_in_place_are_followed(device):
    layer = RBFLayer(5, 21, device=device)
    layer(torch.randn(3, 5, device=device))
    torch.nn.init.constant_(layer.log_sigma, -9.0)
    x = (layer.centers + 1e-4 * torch.randn_like(layer.centers)).detach()
    assert_close(layer(x), reference.layer_output(layer, x), 1e-5)


def test_strided_and_unaligned_inputs_and_gradients(device):
    x, centers, sigma = make_inputs(device, m=20)
    by_columns = x.detach().T.contiguous().T.requires_grad_()
    functional.rbf(by_columns, centers, sigma).sum().backward()
    reference.activations(x, centers, sigma).sum().backward()
    assert_close(by_columns.grad, x.grad, 1e-4)
    grad = torch.ones(28 * 20 + 1, device=device)[1:].view(28, 20)
    (actual,) = torch.autograd.grad(functional.rbf(x[1:], centers, sigma), x, grad)
    assert_close(actual[1:], x.grad[1:], 1e-4)


@pytest.mark.parametrize("basis", ["laplacian", "linear", "thin_plate", "wendland"])
def test_rows_on_centers(device, basis):
    _, centers, sigma = make_inputs(device)
    x = centers.detach().clone().requires_grad_()
    out = functional.rbf(x, centers, sigma, basis=basis)
    assert_close(out, reference.activations(x, centers, sigma, basis), 3e-5)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(out.sum(), (x, centers)))


@pytest.mark.parametrize("gap", [0, 1e4])
@pytest.mark.parametrize("basis", ["gaussian", "matern52"])
def test_infinite_rows_add_no_gradient(device, basis, gap):
    x, centers, sigma = make_inputs(device, gap=gap)
    padded = torch.cat([x, x.new_full((1, 5), 1e20), x.new_full((1, 5), torch.inf)])
    results = [functional.rbf(rows, centers, sigma, basis=basis) for rows in (padded, x)]
    assert not results[0][-2:].any()
    for actual, expected in zip(
        *(torch.autograd.grad(out.sum(), (x, centers, sigma)) for out in results)
    ):
        assert_close(actual, expected, 1e-6)


def test_far_rows_stay_normalized_and_nan_stays_in_its_row(device):
    x, centers, sigma, weight = (tensor.detach() for tensor in make_inputs(device, m=70, t=2))
    x[0], x[1, 2] = 1e4, torch.nan
    phi = functional.rbf(x, centers, sigma, normalize=True)
    out = functional.rbf_linear(x, centers, sigma, weight, normalize=True)
    assert_close(phi[0].sum(), 1, 1e-6)
    assert_close(out[0], weight @ phi[0], 1e-5)
    for result in (phi, out, functional.rbf(x, centers, sigma)):
        assert result[1].isnan().all() and result[2:].isfinite().all()


def test_outputs_can_be_written_in_place(device):
    x, centers, sigma, weight = make_inputs(device, t=2)
    gradients = [
        torch.autograd.grad(
            scale(functional.rbf_linear(x, centers, sigma, weight, normalize=True), 2).sum(), x
        )
        for scale in (torch.Tensor.mul_, torch.mul)
    ]
    assert torch.equal(gradients[0][0], gradients[1][0])


def test_second_derivatives_use_plain_ops(device):
    x, centers, sigma = make_inputs(device)
    results = []
    for function in (functional.rbf, reference.activations):
        (slope,) = torch.autograd.grad(function(x, centers, sigma).sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), x)[0])
    assert_close(*results, 1e-4)


def test_a_compiled_network_uses_the_kernels(device, launches):
    network = RBFNetwork(5, 21, 2, normalize=True, device=device)
    x = torch.randn(29, 5, device=device)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="aot_eager")
    actual = torch.autograd.grad(compiled(x).square().sum(), [*network.parameters()])
    assert {launch.name for launch in launches} == {
        "prepare_operands",
        "multiply_activations",
        "compute_gradients",
    }
    loss = reference.network_output(network, x).square().sum()
    for gradient, expected in zip(actual, torch.autograd.grad(loss, [*network.parameters()])):
        assert_close(gradient, expected, 1e-4)


def test_what_is_not_covered_uses_the_torch_path(device, launches):
    x, centers, sigma = (tensor.detach() for tensor in make_inputs(device))
    expected = reference.activations(x, centers, sigma)
    custom = functional.rbf(x, centers, sigma, basis=reference.BASES["gaussian"])
    assert_close(custom, expected, 1e-5)
    assert_close(functional.rbf(x.double(), centers.double(), sigma.double()), expected, 1e-10)
    assert_close(torch.vmap(lambda row: functional.rbf(row, centers, sigma))(x), expected, 1e-5)
    assert functional.rbf(x[:0], centers, sigma).shape == (0, len(centers))
    labels = functional.nearest(x, centers, metric="manhattan").indices
    assert torch.equal(labels, torch.cdist(x, centers, 1).argmin(1))
    assert not launches


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("method", ["lstsq", "cg"])
def test_solve(device, launches, method, normalize):
    x, weight = torch.randn(121, 5, device=device), torch.rand(121, device=device)
    y = x[:, :2].sin()
    network = RBFNetwork.from_centers(x[:12], 2, sigma=2.0, normalize=normalize)
    network.solve(x, y, ridge=0.1, method=method, sample_weight=weight)
    products = [launch for launch in launches if launch.name == "multiply_activations"]
    assert launches and any(not launch.arguments["FOR_ROWS"] for launch in products) == (
        method == "cg"
    )
    phi = reference.layer_output(network.rbf, x).cpu()
    w, b = reference.ridge_solution(phi, y, 0.1, weight)
    assert_close(network(x), phi @ w + b, 1e-2 if method == "cg" else 1e-4)


def test_offsets_past_int32(device):
    if is_interpreted() or torch.cuda.mem_get_info(device)[0] < 40 * 2**30:
        pytest.skip("needs a GPU with 40 GB free")
    x = torch.randn(2**25 + 70, 64, device=device, dtype=torch.bfloat16).requires_grad_()
    centers, end = x[:65].detach().float(), x[-70:].detach().double().requires_grad_()
    phi, expected = functional.rbf(x, centers, 8.0), reference.activations(end, centers, 8.0)
    assert_close(phi[-70:], expected, 3e-5)
    (actual,) = torch.autograd.grad(phi, x, phi.detach())
    assert_close(actual[-70:], torch.autograd.grad(expected, end, expected.detach())[0], 1e-2)
