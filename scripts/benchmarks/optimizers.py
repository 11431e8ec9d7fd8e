"""The optimizers against torch's, geoopt's and POGO, and what their loop and their logging cost.

``--only "Langevin time"`` runs every row that times AnnealedLangevin against a peer.
"""

import functools
import itertools
import runpy
import statistics
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import geoopt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import torchgeowalk as gw
from benchmarks.harness import Options, Row, fastest, timed
from problems.objectives import ica

Annealing, Langevin, Adam = gw.optim.GeodesicAnnealing, gw.optim.AnnealedLangevin, geoopt.optim.RiemannianAdam


#: For 100 steps on the rotation. Ours and Cayley's are the best of three that were tried.
ROTATION_RATES = {
    "ours": 3.5,
    "Adam, orthogonal (exp)": 0.01,
    "Adam, orthogonal (Cayley)": 0.025,
    "RiemannianAdam": 0.5,
}


@functools.cache
def digits() -> list[Tensor]:
    """Training images, test images, training labels, test labels."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split(images.astype("float32") / 16, labels, test_size=0.3, random_state=0)
    return [torch.as_tensor(part) for part in parts]


def network(seed: int, *widths: int, manifold: Any = None) -> nn.Module:
    """A perceptron whose first layer is orthogonal."""
    torch.manual_seed(seed)
    layers = [nn.Linear(a, b) for a, b in zip(widths, widths[1:], strict=False)]
    frame = nn.init.orthogonal_(torch.empty(widths[1], widths[0]))
    layers[0].weight = geoopt.ManifoldParameter(frame, manifold=manifold or geoopt.Stiefel())
    return nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])


def repeat(function: Callable[[], object], times: int) -> Callable[[], object]:
    return lambda: [function() for _ in range(times)]


class Unmixing(nn.Module):
    def __init__(self, seed: int, contrast: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        start = gw.SpecialOrthogonal(8).random(seed=seed).data
        self.rotation, self.contrast = geoopt.ManifoldParameter(start, manifold=geoopt.Stiefel()), contrast

    def forward(self) -> Tensor:
        return self.contrast(self.rotation)


def multimodal(options: Options) -> Iterator[Row]:
    problem, (seeds, steps) = ica(), (1, 20) if options.quick else (20, 1000)

    def annealed(seed: int) -> int | None:
        model = Unmixing(seed, problem.objective)
        optimizer = Annealing(model.parameters(), total_steps=steps, vectorize=True, seed=seed)
        return next((step + 1 for step in range(steps) if float(optimizer.step(model) or 0) <= problem.goal), None)

    def descended(seed: int, lr: float) -> bool:
        model = Unmixing(seed, problem.objective)
        optimizer = Adam(model.parameters(), lr=lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        for _ in range(steps):
            optimizer.zero_grad()
            loss = model()
            if loss <= problem.goal:
                return True
            loss.backward()
            optimizer.step()
            scheduler.step()
        return False

    rates = (0.1, 1.0) if options.peers else ()
    found = [count for seed in range(seeds) if (count := annealed(seed))]
    peers = {f"RiemannianAdam lr={lr}": float(sum(descended(seed, lr) for seed in range(seeds))) for lr in rates}
    note = (
        f"19 of 20 wanted, within {steps} steps; median {statistics.median(found or [0]):g}, most {max(found or [0])}"
    )
    if peers and not any(peers.values()):  # no ratio to a count of zero
        peers, note = {}, note + "; RiemannianAdam 0"
    yield Row("ICA", f"of {seeds} seeds", len(found), peers, correct=options.quick or len(found) >= 19, note=note)


def vectorized(options: Options) -> Iterator[Row]:
    steps = 1 if options.quick else 10
    torch.manual_seed(0)
    x, y = torch.randn(32, 8), torch.randn(32, 3)

    def rate(walkers: int, backward: bool, vectorize: bool) -> tuple[float, Any]:
        model = network(0, 8, 8, 16, 3)
        optimizer = Annealing(model.parameters(), walkers=walkers, vectorize=vectorize, seed=0)

        def closure() -> Tensor:
            loss = nn.functional.mse_loss(model(x), y)
            if backward:
                optimizer.zero_grad()
                loss.backward()
            return loss

        first = optimizer.step(closure)
        return walkers * steps / fastest(repeat(lambda: optimizer.step(closure), steps)), first

    for walkers, backward in itertools.product([16] if options.quick else [128, 1024], [True, False]):
        (ours, loss), (loop, expected) = rate(walkers, backward, True), rate(walkers, backward, False)
        name = f"vectorize, 8-8-16-3 network, {walkers} walkers, closure {'with' if backward else 'without'} backward"
        yield Row(name, "candidates/s", ours, {"our loop": loop}, target=10, correct=torch.allclose(loss, expected))


def overhead(options: Options) -> Iterator[Row]:
    steps = 1 if options.quick else 40
    a, b, c = parameters = list(network(0, 4, 4, 2).parameters())[:3]
    optimizer = Annealing(parameters, seed=0)

    def closure() -> Tensor:
        return a.trace() + b.square().sum() + c.square().sum()

    optimizer.step(closure)
    calls = steps * optimizer.evaluations
    extra = fastest(repeat(lambda: optimizer.step(closure), steps)) - fastest(repeat(closure, calls))
    yield Row("overhead of the loop", "µs a candidate", 1e6 * extra / calls, {"limit": 20}, 1, lower_is_better=True)


def epochs(model: nn.Module, optimizer: torch.optim.Optimizer, count: int) -> float:
    """Train, and return the test accuracy in percent."""
    images, test_images, labels, test_labels = digits()
    order = torch.Generator("cpu").manual_seed(0)
    for _ in range(count):
        for rows in torch.randperm(len(images), generator=order, device="cpu").split(64):

            def closure(rows: Tensor = rows) -> Any:
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
                loss.backward()
                return loss

            optimizer.step(closure)
    return 100 * float((model(test_images).argmax(1) == test_labels).float().mean())


def accuracy(options: Options) -> Iterator[Row]:
    seeds, count = (1, 1) if options.quick else (5, 20)

    def mean(kind: Any, lr: float) -> float:
        models = (network(seed, 64, 64, 32, 10) for seed in range(seeds))
        return statistics.mean(epochs(model, kind(model.parameters(), lr=lr), count) for model in models)

    annealed = functools.partial(Langevin, total_steps=count * len(digits()[0].split(64)))
    for lr in (1e-3, 1e-2):
        ours, peers = mean(annealed, lr), {"RiemannianAdam": mean(Adam, lr)} if options.peers else {}
        name, note = f"Langevin accuracy on digits, lr={lr}", f"{count} epochs, mean of {seeds} seeds; within 1 wanted"
        yield Row(
            name, "%", ours, peers, correct=options.quick or ours >= max(peers.values(), default=0) - 1, note=note
        )


def milliseconds(step: Callable[[], object], steps: int, options: Options) -> float:
    steps = 1 if options.quick else steps
    return 1e3 * fastest(repeat(step, steps), 1 if options.quick else 2) / steps


def with_gradients(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def plain_step(options: Options) -> Iterator[Row]:
    def time(kind: Any, width: int, steps: int, **settings: Any) -> float:
        model = nn.Sequential(*[nn.Linear(width, width) for _ in range(25)])
        optimizer = kind(with_gradients(list(model.parameters())), weight_decay=0.01, **settings)
        return milliseconds(optimizer.step, steps, options)

    for width, steps in [(8, 1)] if options.quick else [(64, 200), (512, 30)]:
        ours = time(Langevin, width, steps, decoupled_weight_decay=True, total_steps=1000)
        for kind, target in (("foreach", 1.0), ("fused", 0.5)):
            peers = {f"AdamW ({kind})": time(torch.optim.AdamW, width, steps, **{kind: True})} if options.peers else {}
            name = f"Langevin time, plain step, 25 layers of {width} x {width}"
            yield Row(name, "ms", ours, peers, target=target, lower_is_better=True)


def parametrized(start: Tensor, kind: str | None) -> Any:
    """With ``kind=None``, torch's default map."""
    module = nn.Module()
    module.weight = nn.Parameter(start.clone())
    return nn.utils.parametrizations.orthogonal(module, orthogonal_map=kind)


def frame_steps(starts: list[Tensor], steps: int, options: Options) -> tuple[float, dict[str, float], str]:
    """Our time, the peers', and a note on POGO's. A parametrization's step includes its forward and backward."""

    def on(kind: Any, manifold: Any) -> float:
        parameters = [geoopt.ManifoldParameter(start.clone(), manifold=manifold()) for start in starts]
        return milliseconds(kind(with_gradients(parameters), lr=0.01).step, steps, options)

    def through(kind: str | None) -> float:
        modules, gradients = [parametrized(x, kind) for x in starts], list(map(torch.randn_like, starts))
        optimizer = torch.optim.Adam(nn.ModuleList(modules).parameters(), lr=1e-4, fused=True)

        def step() -> None:
            optimizer.zero_grad()
            torch.autograd.backward([module.weight for module in modules], gradients)
            optimizer.step()

        return 1e3 * min(timed(step)[0] for _ in range(2))  # up to seconds each

    ours = on(Langevin, geoopt.Stiefel)
    if not options.peers:
        return ours, {}, ""
    peers = {f"RiemannianAdam ({kind.__name__})": on(Adam, kind) for kind in (geoopt.Stiefel, geoopt.EuclideanStiefel)}
    peers |= {"Adam, orthogonal (default)": through(None), "Adam, orthogonal (Cayley)": through("cayley")}
    try:
        from pogo import POGO
        from pogo.base import VectorAdam
    except ImportError:
        return ours, peers, "pogo-torch is not installed"
    parameters = with_gradients([nn.Parameter(x.reshape(-1, *x.shape[-2:]).mT.contiguous()) for x in starts])
    time = milliseconds(POGO(parameters, VectorAdam(), lr=0.01).step, steps, options)
    return ours, peers, f"POGO, which stays near the manifold only for short steps, {time:.4g}"


def frames_step(options: Options) -> Iterator[Row]:
    n, count = (8, 4) if options.quick else (1024, 1000)
    small = torch.linalg.qr(torch.randn(count, 16, 4))[0].contiguous()
    cases = {
        f"{n} x {n}": ([torch.linalg.qr(torch.randn(n, n))[0].contiguous()], 2),
        f"{count} frames of 16 x 4 in one tensor": ([small], 20),
        f"{count} frames of 16 x 4, each a parameter": (list(small), 2),
    }
    for name, (starts, steps) in cases.items():
        ours, peers, note = frame_steps(starts, steps, options)
        yield Row(f"Langevin time, frames step, {name}", "ms", ours, peers, target=2, lower_is_better=True, note=note)


def sparse_step(options: Options) -> Iterator[Row]:
    size, looked_up, width = (100, 8, 4) if options.quick else (10**6, 1024, 32)

    def time(kind: Any, manifold: Any) -> float:
        table = geoopt.ManifoldParameter(manifold.projx(0.05 * torch.randn(size, width)), manifold=manifold)
        nn.functional.embedding(torch.randint(size, (looked_up,)), table, sparse=True).sum().backward()
        optimizer = kind([table], lr=0.01)
        repeat(optimizer.step, 1 if options.quick else 41)()  # past the one kick, which copies the whole table
        return milliseconds(optimizer.step, 30, options)

    for manifold in (geoopt.Euclidean(), geoopt.Sphere(), geoopt.PoincareBall()):
        peers = {"SparseRiemannianAdam": time(geoopt.optim.SparseRiemannianAdam, manifold)} if options.peers else {}
        name = f"Langevin time, sparse step, {looked_up} of {size:,} rows on {type(manifold).__name__}"
        yield Row(name, "ms", time(Langevin, manifold), peers, target=0.5, lower_is_better=True)


class Rotation:
    """The problem of examples/language_model.py. It downloads SmolLM2-135M, unless it is to be quick."""

    def __init__(self, options: Options) -> None:
        self.example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "language_model.py"))
        torch.manual_seed(0)
        name = "random" if options.quick else "HuggingFaceTB/SmolLM2-135M"
        model, rows = self.example["load"](name, self.example["python_manual"](), options.device)
        self.x, self.held_out = (self.example["activations"](model, part) for part in (rows[:4], rows[-1:]))
        self.start = self.example["random_hadamard"](self.x.shape[-1])

    def result(self, name: str, lr: float, steps: int) -> tuple[float, float]:
        """Seconds, and the error on held-out text."""
        module: Any
        if "orthogonal" in name:
            module = parametrized(self.start, "cayley" if "Cayley" in name else "matrix_exp")
            optimizer: Any = torch.optim.Adam(module.parameters(), lr=lr, fused=True)
        else:
            module = nn.Module()
            module.weight = geoopt.ManifoldParameter(self.start.clone(), manifold=geoopt.EuclideanStiefel())
            kind = functools.partial(Langevin, total_steps=steps) if name == "ours" else Adam
            optimizer = kind(module.parameters(), lr=lr)
        torch.manual_seed(0)
        seconds = timed(lambda: self.example["train"](lambda: module.weight, optimizer, self.x, steps))[0]
        return seconds, float(self.example["relative_error"](self.held_out, module.weight.detach()))


def rotation(options: Options) -> Iterator[Row]:
    problem, steps = Rotation(options), 4 if options.quick else 100
    names = [name for name in ROTATION_RATES if name != "ours" and options.peers]
    results = {name: problem.result(name, ROTATION_RATES[name], steps) for name in names}
    best = min(results, key=lambda name: results[name][1], default=None)
    for share in (0.5, 0.75, 1, 1.5, 2) if best else (1,):
        seconds, error = problem.result("ours", ROTATION_RATES["ours"], int(share * steps))
        if best is None or error <= results[best][1]:
            break
    notes = [f"{name} {reached:.5f} in {time:.1f} s" for name, (time, reached) in results.items()]
    note = "; ".join([f"ours {error:.5f} in {int(share * steps)} steps", *notes])
    peers, reached = ({best: results[best][0]}, error <= results[best][1]) if best else ({}, True)
    name = f"Langevin time, rotation, to the best peer's error after {steps} steps"
    yield Row(name, "s", seconds, peers, target=2, lower_is_better=True, correct=options.quick or reached, note=note)


def gibbs(options: Options) -> Iterator[Row]:
    copies, exact = 100 if options.quick else 10_000, 0.8000908  # coth 5 - 1/5
    x = geoopt.ManifoldParameter(gw.Sphere(3).random(copies, 3, seed=0).data, manifold=geoopt.Sphere())
    optimizer = Langevin([x], lr=0.01, schedule=gw.schedules.Geometric(0.2, 1.0), seed=0)
    for _ in range(2000):
        optimizer.zero_grad()
        (-x[:, 2].sum()).backward()
        optimizer.step()
    mean, stderr = x[:, 2].mean().item(), x[:, 2].std().item() / copies**0.5
    note = f"± {stderr:.4f}; exactly {exact:.4f}"
    yield Row(
        "Langevin's Gibbs law, exp(5 x₃) on S²", "E x₃", mean, {}, correct=abs(mean - exact) < 4 * stderr, note=note
    )


def logging(options: Options) -> Iterator[Row]:
    problem = ica()

    def anneal(writer: Any) -> None:
        model = Unmixing(0, problem.objective)
        optimizer = Annealing(model.parameters(), vectorize=True, seed=0, writer=writer)
        repeat(lambda: optimizer.step(model), 2 if options.quick else 200)()

    def train(writer: Any) -> None:
        model = network(0, 64, 64, 32, 10)
        epochs(model, Langevin(model.parameters(), lr=0.01, writer=writer), 1 if options.quick else 300)

    def logged(work: Callable[[Any], None]) -> None:
        with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
            work(writer)

    for name, work in {"GeodesicAnnealing": anneal, "AnnealedLangevin": train}.items():
        # In turns, so that a drift in the machine's speed falls on both.
        runs = functools.partial(work, None), functools.partial(logged, work)
        times = [[timed(run)[0] for run in runs] for _ in range(1 if options.quick else 4)]
        without, with_writer = map(min, zip(*times, strict=True))
        yield Row(f"logging, {name}", "s", with_writer, {"no writer": without}, target=0.97, lower_is_better=True)


PARTS = {
    "ICA": multimodal,
    "vectorize": vectorized,
    "overhead": overhead,
    "Langevin accuracy": accuracy,
    "Langevin time, plain step": plain_step,
    "Langevin time, frames step": frames_step,
    "Langevin time, sparse step": sparse_step,
    "Langevin time, rotation": rotation,
    "Langevin's Gibbs law": gibbs,
    "logging": logging,
}


def run(options: Options) -> Iterator[Row]:
    for name, part in PARTS.items():
        if options.wants(name):
            yield from part(options)
