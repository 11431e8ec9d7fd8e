"""A network predicts an object's rotation from three noisy landmarks, and how sure it is, as a matrix Fisher law.

The noise differs from one view to the next, and landmarks go missing. With one left, any turn about it fits as well,
and the predicted law spreads along that circle. Training is maximum likelihood, logged to TensorBoard.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

import torchgeowalk as gw
from torchgeowalk.distributions import MatrixFisher, Uniform

ROTATIONS = gw.SpecialOrthogonal(3)
LEAST_NOISE, MOST_NOISE, VISIBLE = 0.1, 0.5, 0.7
LEVEL = 0.9  # of the credible regions


def views(count: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Rotations; where their three axes were seen, or 0; and the precision of each sighting, or 0."""
    rotations = Uniform(ROTATIONS, device=device).sample((count,))
    noise = torch.empty(count, 1, 3, device=device).uniform_(LEAST_NOISE, MOST_NOISE)
    visible = torch.rand_like(noise) < VISIBLE
    return rotations, (rotations + noise * torch.randn_like(rotations)) * visible, visible / noise**2


class PoseNetwork(nn.Module):
    def __init__(self, width: int = 128) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(12, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.matrix, self.log_gain = nn.Linear(width, 9), nn.Linear(width, 3)

    def forward(self, landmarks: Tensor, precision: Tensor) -> MatrixFisher:
        hidden = self.body(torch.cat([landmarks, precision.log1p() / 2 - 1], -2).flatten(-2))
        return MatrixFisher(self.matrix(hidden).unflatten(-1, (3, 3)) * self.log_gain(hidden).exp().unsqueeze(-2))


@torch.no_grad()
def report(network: PoseNetwork, device: str, writer: SummaryWriter) -> None:
    truth, landmarks, precision = views(1000, device)
    law, best = network(landmarks, precision), MatrixFisher(landmarks * precision)  # the exact posterior
    print(
        f"Held-out log likelihood: {law.log_prob(truth).mean():.2f}, where {best.log_prob(truth).mean():.2f} is ideal"
    )
    draws = law.sample((100,))
    covered = (law.log_prob(draws) > law.log_prob(truth)).float().mean(0) < LEVEL
    print(f"The {LEVEL:.0%} credible regions hold {covered.float().mean():.0%} of the true rotations")
    error, expected = ROTATIONS.dist(law.mode, truth).rad2deg(), ROTATIONS.dist(law.mode, draws).mean(0).rad2deg()
    for count in range(4):
        chosen = (precision > 0).sum((-1, -2)) == count
        print(f"{count} landmarks: an error of {error[chosen].mean():.0f}°, expected {expected[chosen].mean():.0f}°")
        writer.add_histogram("held out/entropy by landmarks", law.entropy()[chosen], count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/pose_uncertainty"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    network = PoseNetwork().to(arguments.device)
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
    with SummaryWriter(str(arguments.out)) as writer:
        for step in range(arguments.steps):
            truth, landmarks, precision = views(128, arguments.device)
            law = network(landmarks, precision)
            loss = -law.log_prob(truth).mean()
            optimizer.zero_grad()
            loss.backward()
            if step % 10 == 0:
                writer.add_scalar("train/loss", loss.item(), step)
                writer.add_scalar("train/entropy", law.entropy().mean().item(), step)  # meets the loss if calibrated
            optimizer.step()
            schedule.step()
        report(network, arguments.device, writer)
    print(f"See the curves with: tensorboard --logdir {arguments.out}")


if __name__ == "__main__":
    main()
