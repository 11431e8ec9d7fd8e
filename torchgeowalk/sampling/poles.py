"""Finding the walls of a polytope at which the density is infinite."""

import math

import numpy
import torch
from torch import Tensor

from torchgeowalk import smc, verdict
from torchgeowalk.kernels.wall_scaling import WallScaling
from torchgeowalk.regions.presolve import independent_rows
from torchgeowalk.runtime.context import Context
from torchgeowalk.smc import Population
from torchgeowalk.target import Preconditioned

INWARDS = 0.05  # of the way to the middle, which takes a walker clear of the other walls
FAR, NEAR = 1e-2, 1e-4  # gaps, in deviations, at which the density is compared
LEAST_ORDER = 0.05  # of a pole; a smooth density changes far less between those gaps
MOST_UNSEEN = 0.003  # of a pole's mass may lie within rounding of its wall: about the error of a default run
CORNERS, INDEPENDENT = 16, 1e-3  # whose edges are the directions; and the least angle of a wall to a corner's others
TURNS_PER_EDGE, MOST_TURNS = 3, 96  # after each trajectory


def add_wall_scaling(context: Context, population: Population) -> list[verdict.Doubt]:
    """Add that move if the density rises without bound towards some walls, as seen from the walker nearest to each."""
    target, table, motion = population.target, population.tuning.get("table"), population.target.motion
    if not (table and isinstance(motion, Preconditioned)) or target.function is None or target.batch:
        return []
    normals, offsets, q = table["normals"], table["offsets"], population.state.position.flatten(0, 2)
    starts = q[(q @ normals.mT).argmax(0)].lerp(q.mean(0), INWARDS)
    gaps = (offsets - (starts * normals).sum(-1)).unsqueeze(-1)
    spreads = (q @ normals.mT).std(0).unsqueeze(-1)  # the preconditioner's own are shrunk by a pole's forces
    places = torch.stack([starts + (gaps - gap * spreads) * table["pushes"] / 2 for gap in (FAR, NEAR)])
    far, near = smc.evaluate(context, target, places[None], population.state.point[:, :1, :1]).energy[0]
    orders = ((far - near) / math.log(FAR / NEAR)).nan_to_num(0, 0, 0)
    if not (orders > LEAST_ORDER).any():
        return []
    root = motion.root[0] if motion.root.ndim == 3 else motion.root[0].diag()
    edges = _edges(context, normals[orders > LEAST_ORDER] @ root) @ root.mT
    turns = min(TURNS_PER_EDGE * edges.shape[1], MOST_TURNS)
    population.global_moves += (WallScaling(normals, offsets, edges.flatten(0, 1), turns),)
    remedy = "dtype=torch.float64, or " * (q.dtype != torch.float64)
    message = (
        f"The density has a pole of order {orders.max():.2f} at a wall, so some of its mass is nearer to the wall than "
        f"{q.dtype} can tell. Use {remedy}gw.Constrained for a simplex or for bounds."
    )
    rounding = torch.finfo(q.dtype).eps * math.sqrt(q.shape[-1])
    return verdict.doubts((rounding ** (1 - orders.max()) > MOST_UNSEEN, message))


def _edges(context: Context, normals: Tensor) -> Tensor:
    """For random corners of these walls, the directions ``(corners, k, dim)`` that leave one wall and keep the rest.

    A walker that is deep in several poles can move in no other direction.
    """
    rows, corners = normals.double().cpu().numpy(), []
    rank = len(independent_rows(rows, INDEPENDENT)[0])
    for weights in (1 + context.random.uniform(CORNERS, len(rows), 1)).cpu().numpy():
        corners.append(numpy.linalg.pinv(rows[independent_rows(weights * rows, 0)[0][:rank]]).T)
    return normals.new_tensor(numpy.stack(corners))
