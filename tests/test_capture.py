"""A step must fit in a CUDA graph: it may hold no operation that waits for the device.

These tests need no card, unlike those of test_graphs.py. They list the ATen operations of the steps that ``gw.sample``
takes, on the branches that a compiled step takes, and compare them with those that are known to synchronise on CUDA.
"""

import contextlib
import traceback
import warnings
from unittest import mock

import laws
import pytest
import torch
from manifolds import table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import torchgeowalk as gw
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, HitAndRun, Kernel, Slice

#: They read values, or shapes that depend on values.
READS = {"_local_scalar_dense", "nonzero", "equal", "allclose", "masked_select", "bincount", "_unique2", "unique_dim"}
#: They check a status on the host, go through MAGMA, or work on one matrix at a time.
FACTORISATIONS = {
    *("_linalg_eigh", "_linalg_svd", "linalg_eig", "_linalg_check_errors", "linalg_matrix_exp", "linalg_lstsq"),
    *("linalg_qr", "geqrf", "linalg_householder_product", "cholesky_solve", "cholesky_inverse"),
}
#: Batches of these stay in cuBLAS, and so can be captured, only up to LARGEST_LU rows.
LU = {"_linalg_solve_ex", "linalg_inv_ex", "_linalg_det", "_linalg_slogdet", "linalg_lu_factor_ex", "linalg_lu_solve"}
LARGEST_LU = 16

LARGE = {
    "SO(17)": lambda: gw.SpecialOrthogonal(17),
    "O(17)": lambda: gw.Stiefel(17, 17),
    "Stiefel(20, 4)": lambda: gw.Stiefel(20, 4),
    "Stiefel(20, 17)": lambda: gw.Stiefel(20, 17),
    "Grassmann(36, 17)": lambda: gw.Grassmann(36, 17),
    "SPD(17)": lambda: gw.SPD(17),
}
#: Complex steps are never compiled, so they are never captured.
REAL = {name: build for name, build in (table.TABLE | LARGE).items() if not build().is_complex}


def offence(name, tensors, indices):
    if name in READS | FACTORISATIONS:
        return name
    if name in LU and tensors[0].shape[-1] > LARGEST_LU:
        return f"{name} of {tensors[0].shape[-1]} rows"
    if name.startswith("index") and any(getattr(index, "dtype", None) == torch.bool for index in indices):
        return f"{name} by a mask"
    if name in ("_to_copy", "copy_") and len({tensor.device for tensor in tensors}) > 1:
        return "a copy between devices"
    return None


class Listener(TorchDispatchMode):
    """Collects each offence, with the line of the library that committed it."""

    def __init__(self):
        super().__init__()
        self.offences, self.kinds = set(), set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        if found := offence(function.overloadpacket.__name__, tensors, tree_leaves(args[1:2])):
            ours = [frame for frame in traceback.extract_stack() if "/torchgeowalk/" in frame.filename]
            where = [f"{frame.filename.rpartition('torchgeowalk/')[2]}:{frame.lineno}" for frame in ours[-2:]]
            self.offences.add(f"{found} at {' > '.join(where)}")
        return result


class Enough(Exception):
    pass


@contextlib.contextmanager
def as_on_a_card():
    """Take the branches that a step takes when it is compiled for a card."""
    with (
        mock.patch("torch.compiler.is_compiling", lambda: True),
        mock.patch("torchgeowalk.manifolds.linalg.on_host", lambda x: False),
    ):
        yield


def kernel_classes(root=Kernel):
    return {root}.union(*map(kernel_classes, root.__subclasses__()))


def offences(space, log_prob, steps=None, **options):
    """Of the first step of each kind in a run, which is stopped after so many ``steps``."""
    listener, taken = Listener(), []

    def watched(step):
        def call(kernel, target, *arguments):
            taken.append(kind := (type(kernel), type(target.motion), target.region is None, target.function is None))
            if len(taken) == steps:
                raise Enough
            if kind in listener.kinds:
                return step(kernel, target, *arguments)
            listener.kinds.add(kind)
            with listener, as_on_a_card():
                return step(kernel, target, *arguments)

        return call

    with contextlib.ExitStack() as stack, contextlib.suppress(Enough):
        stack.enter_context(warnings.catch_warnings(action="ignore", category=gw.ConvergenceWarning))
        for kind in kernel_classes():
            if "step" in vars(kind):
                stack.enter_context(mock.patch.object(kind, "step", watched(kind.step)))
        gw.sample(space, log_prob, seed=0, compile=False, **options)
    assert listener.kinds, "the run took no step"
    return sorted(listener.offences)


def well(manifold):
    """A smooth log density with one peak, made of harmless operations."""
    home = manifold.base_point(torch.float32, torch.get_default_device())
    if isinstance(manifold, gw.Grassmann):
        return lambda x: 10 * (x.mT @ home).square().sum((-1, -2))
    if manifold.quotient:
        return lambda x: -10 * (manifold.features(x) - manifold.features(home)).square().sum(-1)
    return lambda x: -10 * manifold.flatten(x - home).square().sum(-1)


@pytest.mark.parametrize("name", REAL)
def test_the_default_step(name):
    manifold = REAL[name]()
    assert not offences(manifold, well(manifold), steps=8, walkers=64)


@pytest.mark.parametrize("shaped", [False, True])
@pytest.mark.parametrize("kernel", [GeodesicWalk, Slice, HitAndRun, Hamiltonian])
@pytest.mark.parametrize("name", ["sphere", "Euclidean", "hyperbolic", "pose", "SO(4)", *LARGE])
def test_each_kernel(name, kernel, shaped):
    manifold = REAL[name]()
    assert not offences(manifold, well(manifold), steps=4, walkers=64, kernel=kernel(shaped=shaped))


@pytest.mark.parametrize(
    "law", [laws.tilted_cap, laws.oracle_cap, laws.ordered_cone, laws.two_caps, laws.bingham, laws.far_modes]
)
def test_regions_and_moves_between_modes(law):
    assert not offences(*law(torch.float32)[:2], draws=4)


@pytest.mark.parametrize(
    ("culprit", "name"),
    [
        (lambda x: float(x.detach().sum()), "_local_scalar_dense"),
        (lambda x: x[x > 0].sum(), "by a mask"),
        (lambda x: torch.det(torch.eye(17) + x[:, :1, None] ** 2), "_linalg_det of 17 rows"),
    ],
)
def test_an_offence_is_heard(culprit, name):
    found = offences(gw.Sphere(3), lambda x: 10 * x[:, 0] + 0 * culprit(x), steps=4, kernel=GeodesicWalk())
    assert any(name in line for line in found)
