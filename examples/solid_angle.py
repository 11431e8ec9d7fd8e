"""The solid angle of a polyhedral cone, and how it responds to each wall."""

import argparse
import math

import torch

import torchgeowalk as gw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dimension", type=int, default=8)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    n = arguments.dimension

    # The cone 0 <= x1 <= ... <= xn. Sorting and signs tile the sphere with 2^n n! copies of it.
    slope = torch.ones((), device=arguments.device, requires_grad=True)
    eye = torch.eye(n, device=arguments.device)
    walls = slope * eye.roll(-1, 1).tril() - eye
    sphere = gw.Sphere(n)
    angle = gw.log_volume(gw.Polytope(sphere, walls), stderr=0.05, seed=0)
    exact = float(gw.log_volume(sphere)) - n * math.log(2) - math.lgamma(n + 1)
    print(f"log solid angle: {angle}; exactly {exact:.4f}")

    angle.value.backward()
    print(f"With each x[i + 1] >= slope * x[i], its derivative in the slope at 1 is {slope.grad:.1f}.")


if __name__ == "__main__":
    main()
