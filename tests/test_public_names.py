"""Every public name can be found, and says what it is."""

import inspect
from importlib import import_module

import pytest

import rbf_torch

PACKAGES = ["", ".functional", ".sklearn", ".lightning", ".tables", ".plots"]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("rbf_torch")


def members(kind):
    """The class's public methods and properties, but for those that another library defines."""
    foreign = {name for base in kind.__mro__ if not is_ours(base) for name in dir(base)}
    # These take tensors whose shapes differ from class to class.
    foreign -= {"forward", "update", "compute"}
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_public = not name.startswith("_") and name not in foreign
        if is_public and inspect.isfunction(function) and is_ours(function):
            yield name, function


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_a_docstring(package):
    module = import_module(f"rbf_torch{package}")
    found = {name: getattr(module, name) for name in module.__all__}
    for name, kind in list(found.items()):
        if inspect.isclass(kind):
            found |= {f"{name}.{member}": function for member, function in members(kind)}
    # Dataclasses and named tuples get their signature as a docstring.
    bare = [n for n, v in found.items() if not v.__doc__ or v.__doc__.startswith(f"{n}(")]
    assert module.__doc__ and bare == []


def test_the_names_imported_on_first_use_are_those_exported():
    assert sorted([*rbf_torch._MODULES, "functional"]) == sorted(rbf_torch.__all__)
    assert set(rbf_torch.__all__) <= set(dir(rbf_torch))
    assert not hasattr(rbf_torch, "RBFlayer")


@pytest.mark.parametrize(
    "name", ["sklearn.KMeans", "sklearn.SOM", "lightning.KMeansModule", "lightning.SOMModule"]
)
def test_an_adapter_has_its_clusterers_options_and_defaults(name):
    package, kind = name.split(".")
    adapter = getattr(import_module(f"rbf_torch.{package}"), kind)
    own, core = (
        {option.name: option.default for option in inspect.signature(c).parameters.values()}
        for c in (adapter, getattr(rbf_torch, kind.removesuffix("Module")))
    )
    different = {"n_clusters", "shape", "batched", "seed", "device", "dtype"}
    shared = {option: default for option, default in core.items() if option not in different}
    assert {option: own[option] for option in shared} == shared
