"""The optimizers against geoopt's RiemannianAdam, and what their loop and their logging cost."""

import functools
import itertools
import statistics
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import geoopt
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import torchgeowalk as gw
from benchmarks.harness import Options, Row, fastest, timed
from benchmarks.objectives import ica

Annealing, Langevin, Adam = gw.optim.GeodesicAnnealing, gw.optim.AnnealedLangevin, geoopt.optim.RiemannianAdam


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

    found = [count for seed in range(seeds) if (count := annealed(seed))]
    peers = {f"RiemannianAdam lr={lr}": float(sum(descended(seed, lr) for seed in range(seeds))) for lr in (0.1, 1.0)}
    note = (
        f"19 of 20 wanted, within {steps} steps; median {statistics.median(found or [0]):g}, most {max(found or [0])}"
    )
    if not any(peers.values()):  # no ratio to a count of zero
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
    for epoch in range(count):
        for rows in torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch)).split(64):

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

    for lr in (1e-3, 1e-2):
        ours, peer = mean(Langevin, lr), mean(Adam, lr)
        name, note = f"Langevin accuracy on digits, lr={lr}", f"{count} epochs, mean of {seeds} seeds; within 1 wanted"
        yield Row(name, "%", ours, {"RiemannianAdam": peer}, correct=options.quick or ours >= peer - 1, note=note)


def step_time(options: Options) -> Iterator[Row]:
    def seconds(kind: Any, widths: tuple[int, ...], manifold: Any) -> tuple[float, float]:
        model = network(0, *widths, manifold=manifold)
        model(torch.randn(64, widths[0])).square().mean().backward()
        optimizer, steps = kind(model.parameters(), lr=0.01), 1 if options.quick else 64
        time = fastest(repeat(optimizer.step, steps)) / steps
        held = sum(
            value.numel() for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)
        )
        return 1e6 * time, held / sum(parameter.numel() for parameter in model.parameters())

    for widths in [(64, 64, 32, 10), (256, 512, 1024, 10)]:
        ours, buffers = seconds(Langevin, widths, geoopt.Stiefel())
        stiefels = {"canonical": geoopt.Stiefel(), "Euclidean": geoopt.EuclideanStiefel()}
        peers = {f"RiemannianAdam ({name})": seconds(Adam, widths, kind)[0] for name, kind in stiefels.items()}
        name, note = f"Langevin step, {'-'.join(map(str, widths))} network", f"{buffers:.2f} parameter-sized buffers"
        yield Row(name, "µs", ours, peers, target=1, lower_is_better=True, correct=buffers <= 3, note=note)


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
    "Langevin step": step_time,
    "Langevin's Gibbs law": gibbs,
    "logging": logging,
}


def run(options: Options) -> Iterator[Row]:
    for name, part in PARTS.items():
        if options.wants(name):
            yield from part(options)
