"""Steps are pure: they run with no data on the meta device, trace whole, and keep walkers where they belong."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map_only

import torchgeowalk as gw
from torchgeowalk import smc
from torchgeowalk.kernels import GeodesicWalk, Hamiltonian, HitAndRun, Slice
from torchgeowalk.randomness import Randomness
from torchgeowalk.runtime.context import Context
from torchgeowalk.target import Geodesics, Preconditioned, Target

MANIFOLDS = [
    gw.Sphere(4),
    gw.SpecialOrthogonal(3),
    gw.SpecialOrthogonal(4),
    gw.Stiefel(4, 2),
    gw.Stiefel(3, 3),
    gw.Grassmann(4, 2),
    gw.Unitary(2),
    gw.SpecialUnitary(2),
    gw.ComplexProjective(3),
    gw.Torus(2),
    gw.Euclidean(2, 2),
    gw.Hyperbolic(3),
    gw.SPD(2),
    gw.Product(gw.Sphere(3), gw.Euclidean(2)),
    gw.Power(gw.Sphere(3), 2),
    gw.Chart(lambda x: torch.diag_embed(2 + x.cos()), 2),
    gw.LevelSet(lambda x: (x * x).sum(-1) + x[:, 0] ** 2 - 1, 3),
]
KERNELS = [GeodesicWalk(), Slice(), HitAndRun(), Hamiltonian()]
REGIONS = ["none", "oracle", "sublevel", "polytope", "ball"]


def region_of(kind, manifold, home):
    """Each holds ``home``, with some room."""

    def gap(x):
        return (manifold.features(x) - manifold.features(home.to(x))).square().sum(-1)

    if kind == "ball" and manifold.has_distance:
        return gw.Ball(manifold, home, 0.5)
    if kind == "polytope":
        return gw.Polytope(manifold, torch.ones(1, manifold.size), float(manifold.flatten(home).sum()) + 0.1)
    return (
        None
        if kind == "none"
        else gw.Region(manifold, lambda x: gap(x) < 0.3)
        if kind == "oracle"
        else gw.Sublevel(manifold, gap, 0.3)
    )


def setting(manifold, kernel, shaped, kind, dtype, device, step=0.2):
    device = torch.device(device or torch.get_default_device())
    home = manifold.base_point(dtype, torch.get_default_device())
    region = region_of(kind, manifold, home)
    beta, random = torch.ones(1, 1, 1, dtype=dtype, device=device), Randomness(0, dtype, device)
    parametrization = manifold.parametrization() if shaped else None
    motion = Preconditioned.round(parametrization, beta.flatten()) if parametrization else Geodesics(manifold)
    region = region and region.prepared(dtype, device, None)
    target = Target(manifold, region, lambda x: -manifold.features(x).square().sum(-1), True, None, motion, beta)
    x = home.to(device).expand(1, 2, 4, *manifold.shape).contiguous()
    state = target.evaluate(motion.lift(x, random), x, kernel.uses_gradient)
    tuning = kernel.start(target, step * beta) | {"num_steps": 2, "tries": 2, "chosen": True}
    if device.type == "meta":  # planning reads the walkers
        tuning |= tree_map_only(
            torch.Tensor, lambda t: t.to(device), setting(manifold, kernel, shaped, kind, dtype, None)[2]
        )
    else:
        tuning = kernel.plan(target, state, tuning)
    return target, state, tuning, lambda: tuple(part[0] for part in kernel.noise(target, tuning, random, 1, 1, 2, 4))


def allowed(manifold, kernel, shaped):
    return manifold.exact or not isinstance(kernel, Slice) or (shaped and manifold.parametrization() is not None)


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
def test_meta_device(manifold, kernel):
    for shaped in (False, True):
        for kind in ("none", "polytope", "ball") if allowed(manifold, kernel, shaped) else ():
            with torch.no_grad():
                target, state, tuning, noise = setting(manifold, kernel, shaped, kind, torch.float32, "meta")
                moved, info = kernel.step(target, state, tuning, noise())
            assert moved.position.is_meta and moved.position.shape == state.position.shape
            assert kernel.tune(target, tuning, info)["step"].is_meta


@pytest.mark.parametrize("kernel", KERNELS, ids=repr)
@pytest.mark.parametrize("manifold", MANIFOLDS, ids=repr)
@torch.no_grad()
def test_one_graph_agrees_with_eager(manifold, kernel):
    shaped = kernel.shaped is None and not isinstance(kernel, HitAndRun)
    if not allowed(manifold, kernel, shaped):
        with pytest.raises(ValueError, match="exact geodesics"):
            gw.sample(manifold, lambda x: -x.square().sum(-1), kernel=type(kernel)(shaped=False), seed=0)
        return
    kind = {GeodesicWalk: "oracle", Slice: "none", HitAndRun: "polytope", Hamiltonian: "sublevel"}[type(kernel)]
    target, state, tuning, noise = setting(manifold, kernel, shaped, kind, torch.float64, None)
    arguments = (target, state, tuning | {"num_steps": 1}, noise())
    torch.compiler.reset()
    traced = torch.compile(kernel.step, fullgraph=True, backend="eager")(*arguments)[0]
    assert torch.allclose(traced.point, kernel.step(*arguments)[0].point) and not torch.equal(traced.point, state.point)


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.sampled_from(MANIFOLDS),
    st.sampled_from(KERNELS),
    st.booleans(),
    st.sampled_from(REGIONS),
    st.sampled_from([torch.float32, torch.float64]),
    st.sampled_from([1e-6, 0.3, 5.0, 1e3]),
)
def test_walkers_stay_on_the_manifold_and_inside(manifold, kernel, shaped, kind, dtype, step):
    kernel = kernel if allowed(manifold, kernel, shaped) else GeodesicWalk()
    with torch.no_grad():
        target, state, tuning, noise = setting(manifold, kernel, shaped, kind, dtype, None, step)
        for _ in range(5):
            state = kernel.step(target, state, tuning, noise())[0]
        assert target.inside(state.point).all() and state.energy.isfinite().all()
        assert torch.allclose(manifold.projx(state.point), state.point, atol=1e-4, rtol=1e-4)


def test_a_stage_of_moves_reads_nothing_from_the_device():
    target, state, _, _ = setting(gw.Sphere(4), Hamiltonian(), True, "ball", torch.float32, "meta")
    context = Context(Randomness(0, torch.float32, torch.device("meta")))
    population = smc.adopt(target, Hamiltonian(), state)
    assert smc.move(context, population, 3, tune=True).acceptance.is_meta and context.evaluations == 3 * 3 * 8


def test_leaps_in_a_gaussian_well_are_exact_only_with_its_curvature():
    random = Randomness(0, torch.float64, torch.get_default_device())
    space, one = gw.Euclidean(100), torch.ones(1, 1, 1, dtype=torch.float64)
    target = Target(space, None, lambda x: -0.5 * x.square().sum(-1), True, None, Geodesics(space), one)
    state, kernel = target.evaluate(random.normal(1, 1, 500, 100), gradient=True), Hamiltonian()

    def acceptance(curvature):
        tuning = kernel.start(target, 0.9 * one) | {"num_steps": 2, "curvature": curvature * one}
        return kernel.step(target, state, tuning, kernel.noise(target, tuning, random, 1, 1, 500))[1].acceptance

    assert acceptance(1).min() > 1 - 1e-9 and acceptance(0).mean() < 0.5
