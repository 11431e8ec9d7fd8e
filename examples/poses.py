"""Poses and orientations as regions: a gripper's tilt cone, and a cubic crystal's fundamental zone.

Both are sampled, compared with closed forms, and saved as tensors.
"""

import argparse
import itertools
import math
from pathlib import Path

import torch
from torch import Tensor

import torchgeowalk as gw

ROTATIONS = gw.SpecialOrthogonal(3)
POSE = gw.Product(ROTATIONS, gw.Euclidean(3))


def tilt(poses: Tensor) -> Tensor:
    """The angle between the gripper's z axis and the vertical."""
    axis = POSE.unpack(poses)[0][..., 2]
    return torch.atan2(axis[..., :2].norm(dim=-1), axis[..., 2])


def distance_from_base(poses: Tensor) -> Tensor:
    return POSE.unpack(poses)[1].norm(dim=-1)


def grasps(most_tilt: float, reach: float) -> gw.Region:
    """The poses that are nearly upright and within reach, with any turn about the gripper's own axis."""
    return gw.Sublevel(POSE, tilt, most_tilt) & gw.Sublevel(POSE, distance_from_base, reach)


def cube_symmetries() -> Tensor:
    """The 24 signed permutation matrices of determinant 1, the identity first."""
    signs = torch.tensor(list(itertools.product([1.0, -1.0], repeat=3)))
    permutations = torch.eye(3)[torch.tensor(list(itertools.permutations(range(3))))]
    matrices = (permutations[:, None] * signs[:, None]).flatten(0, 1)
    return matrices[matrices.det() > 0]


def fundamental_zone(symmetries: Tensor) -> gw.Region:
    """The rotations that are nearer to the identity than to any other symmetry ``S``.

    Distance falls as the trace of ``SᵀR`` rises, so each condition ``tr(SᵀR) <= tr(R)`` is linear in ``R``.
    """
    return gw.Polytope(ROTATIONS, (symmetries[1:] - symmetries[0]).flatten(1))


def degrees(rotations: Tensor) -> Tensor:
    return ROTATIONS.dist(torch.eye(3).to(rotations), rotations).rad2deg()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/poses"))
    parser.add_argument("--tilt", type=float, default=15.0, help="the cone's half-angle, in degrees")
    parser.add_argument("--reach", type=float, default=0.5, help="the greatest distance from the base")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    cone, reach = math.radians(arguments.tilt), arguments.reach
    if not (0 < cone < math.pi and reach > 0):
        parser.error("--tilt must be between 0 and 180, and --reach positive")

    upright = POSE.pack(torch.eye(3), torch.zeros(3))
    poses = gw.sample(grasps(cone, reach), init=upright, device=arguments.device, seed=arguments.seed)
    print(poses)
    print(f"  cosine of tilt: {poses.mean(lambda x: tilt(x).cos())}, exactly {(1 + math.cos(cone)) / 2:.6g}")
    print(f"  distance from base: {poses.mean(distance_from_base)}, exactly {0.75 * reach:.6g}")

    zone = fundamental_zone(cube_symmetries())
    orientations = gw.sample(zone, device=arguments.device, seed=arguments.seed)
    print(orientations)
    # The zone is 1/24 of SO(3), and holds the whole ball of 45 degrees.
    share = 24 * (math.pi / 4 - math.sin(math.pi / 4)) / math.pi
    print(
        f"  disorientation in degrees: {orientations.mean(degrees)}, at most {degrees(orientations.points).max():.1f}"
    )
    print(f"  share below 45 degrees: {orientations.mean(lambda x: (degrees(x) < 45).float())}, exactly {share:.6g}")

    arguments.out.mkdir(parents=True, exist_ok=True)
    rotations, shifts = POSE.unpack(poses.points.flatten(0, 1).cpu())
    path = arguments.out / "poses.pt"
    torch.save(
        {"rotations": rotations, "shifts": shifts, "orientations": orientations.points.flatten(0, 1).cpu()}, path
    )
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
