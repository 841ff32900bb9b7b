"""Compilers, exporters and transforms give eager mode's values, with nothing set by the user."""

import copy
import pickle
from importlib.util import find_spec

import pytest
import torch
from torch import func, nn

from rbf_torch import KMeans, RBFNetwork
from tests import reference
from tests.reference import BASES, assert_close


@pytest.fixture(params=["near", "far"])
def case(request, device, monkeypatch):
    """A network and rows that take a product, near the origin or in two groups 1e4 apart."""
    monkeypatch.setattr("rbf_torch.ops.rbf.autograd.MAX_TINY_SIZE", 0)
    gap = 1e4 if request.param == "far" else 0.0
    centers, x = (reference.far_groups(n, gap=gap).to(device) for n in (40, 300))
    return RBFNetwork.from_centers(centers, 2, sigma=1.5), x


def gradients(network, call, x):
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(call(x).sum(), [*network.parameters()])]
    )


def test_compile(case):
    network, x = case
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True)
    assert_close(compiled(x), reference.network_output(network, x), 1e-5)
    assert_close(gradients(network, compiled, x), gradients(network, network, x), 1e-4)


@pytest.mark.parametrize("basis", [*BASES, torch.cos])
@pytest.mark.parametrize("normalize", [False, True])
def test_every_basis_is_one_graph(basis, normalize, device):
    network = RBFNetwork(3, 8, basis=basis, normalize=normalize, sigma_per="feature", device=device)
    x = torch.randn(2, 10, 3, device=device)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    assert_close(compiled(x), network(x), 1e-3 if normalize else 1e-5)


def test_a_compiled_network_follows_new_centers(device):
    network = RBFNetwork(3, 8, sigma=1.0, device=device)
    torch.compiler.reset()
    compiled = torch.compile(network, fullgraph=True, backend="eager")
    x = reference.far_groups(50).to(device)
    compiled(x)
    network.rbf.centers = x[:8]
    assert_close(compiled(x), reference.network_output(network, x), 1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(case, strict):
    network, x = case
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(network, (x[:5],), dynamic_shapes=shapes, strict=strict)
    assert_close(program.module()(x), network(x), 1e-5)


def load_onnx_model(path):
    """In onnxruntime or, where that has no build, in ONNX's reference evaluator."""
    if find_spec("onnxruntime") is None:
        from onnx.reference import ReferenceEvaluator

        return ReferenceEvaluator(str(path))
    from onnxruntime import InferenceSession

    return InferenceSession(path, providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("options", [{}, {"basis": "matern32", "normalize": True}], ids=str)
def test_onnx_with_a_dynamic_batch(case, options, tmp_path):
    pytest.importorskip("onnxscript")
    x, path = case[1].cpu(), tmp_path / "network.onnx"
    network = RBFNetwork.from_centers(case[0].rbf.centers.cpu(), 2, sigma=1.5, **options).eval()
    shapes = ({0: torch.export.Dim("rows")},)
    torch.onnx.export(network, (x[:5],), path, dynamic_shapes=shapes, verbose=False)
    assert_close(load_onnx_model(path).run(None, {"x": x.numpy()})[0], network(x), 1e-5)


def test_vmap(case):
    network, x = case
    assert_close(func.vmap(network)(x), network(x), 1e-5)


def test_vmap_over_an_ensemble(case):
    network, x = case
    other = copy.deepcopy(network)
    other.rbf.sigma = 2.5
    stacked = func.stack_module_state([network, other])
    outputs = func.vmap(lambda state: func.functional_call(network, state, x))(stacked)
    assert_close(outputs, torch.stack([network(x), other(x)]), 1e-5)


def test_jacrev_jvp_and_hessian(case):
    network, x = case
    row, tangent = x[0], torch.randn_like(x)

    def exact(rows):
        return reference.network_output(network, rows)

    assert_close(func.jacrev(network)(row), func.jacrev(exact)(row.double()), 1e-4)
    assert_close(func.hessian(network)(row), func.hessian(exact)(row.double()), 1e-4)
    expected = func.jvp(exact, (x.double(),), (tangent.double(),))[1]
    assert_close(func.jvp(network, (x,), (tangent,))[1], expected, 1e-4)
    with torch.autograd.forward_ad.dual_level():
        dual = network(torch.autograd.forward_ad.make_dual(x, tangent))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected, 1e-4)


def test_double_backward(case):
    network, x = case
    x = x.requires_grad_()

    def penalty(call):
        return lambda rows: (
            torch.autograd.grad(call(rows).square().sum(), rows, create_graph=True)[0] ** 2
        )

    exact = penalty(lambda rows: reference.network_output(network, rows))
    assert_close(gradients(network, penalty(network), x), gradients(network, exact, x), 1e-4)


def test_autocast_changes_nothing(case, device):
    network, x = case
    with torch.autocast(device.type, torch.bfloat16):
        out, grads = (
            network(x),
            gradients(network, lambda rows: network.rbf(rows).sum() + network(rows), x),
        )
        assert network(x.bfloat16()).dtype == torch.float32
    assert torch.equal(out, network(x))
    assert_close(
        grads, gradients(network, lambda rows: network.rbf(rows).sum() + network(rows), x), 1e-2
    )


def test_reduced_matmul_precision_changes_nothing(device):
    network, x = RBFNetwork(64, 64, device=device), torch.randn(500, 64, device=device)
    torch.set_float32_matmul_precision("medium")
    try:
        outputs = network(x), func.vmap(network)(x)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    for out in outputs:
        assert_close(out, reference.network_output(network, x), 1e-5)


@pytest.mark.parametrize("target", [torch.half, torch.bfloat16, torch.double])
def test_casts(case, target):
    network, x = case[0].to(target), case[1].to(target)
    out = network(x)
    assert out.dtype == target
    assert_close(out, reference.network_output(network, x), max(torch.finfo(target).eps, 1e-11))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies(case, clone):
    network, x = case
    assert torch.equal(clone(network)(x), network(x))


def test_meta_device(case):
    network, x = case
    with torch.device("meta"):
        empty = RBFNetwork(3, 40, 2)
        assert empty(torch.empty(7, 3)).shape == (7, 2)
    empty.to_empty(device=x.device).load_state_dict(network.state_dict())
    assert torch.equal(empty(x), network(x))


def test_a_clusterer_inside_a_traced_model(case):
    x = case[1]
    model = nn.Sequential(KMeans(6, seed=0).fit(x))
    torch.compiler.reset()
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(x), model[0].labels)
    program = torch.export.export(model, (x[:5],), dynamic_shapes=({0: torch.export.Dim("rows")},))
    assert torch.equal(program.module()(x), model[0].labels)
