"""What ``applicability`` returns."""

from dataclasses import dataclass, fields
from typing import Literal, NamedTuple

from torch import Tensor

#: "holds" is a known fact. "not refuted" means only that a probe found nothing, and "unknown" that none could be made.
Status = Literal["holds", "not refuted", "unknown", "fails"]


class Counterexample(NamedTuple):
    """Points ``(k, *shape)`` in order along one geodesic, with the objective's ``values`` there; or for curvature, one
    point ``(1, *shape)`` with the ``tangents`` ``(2, *shape)`` that span a plane at it."""

    points: Tensor
    values: Tensor | None = None
    tangents: Tensor | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Finding:
    """The verdict on one hypothesis."""

    status: Status
    reason: str
    counterexample: Counterexample | None = None

    @property
    def supported(self) -> bool:
        return self.status in ("holds", "not refuted")

    def __repr__(self) -> str:
        return f"{self.status}: {self.reason}"


@dataclass(frozen=True, repr=False, eq=False)
class Applicability:
    """Whether the hypotheses of the theorems hold. Sampling and annealing are valid without them."""

    #: Non-negative sectional curvature, for Theorems 3, 4, 48, 53 and 56.
    curvature: Finding
    #: Non-negative Ricci curvature, which is enough for Theorem 57.
    ricci: Finding
    #: Strong convexity of the region's interior.
    region: Finding
    #: Geodesic convexity of the objective, if one was given.
    objective: Finding | None

    @property
    def applies(self) -> bool:
        """Whether every hypothesis is known to hold, or was probed and not refuted."""
        return all(finding.supported for finding in self._findings.values())

    @property
    def _findings(self) -> dict[str, Finding]:
        return {field.name: finding for field in fields(self) if (finding := getattr(self, field.name))}

    def __repr__(self) -> str:
        statuses = {finding.status for finding in self._findings.values()}
        if "fails" in statuses:
            verdict = "do not all hold"
        elif "unknown" in statuses:
            verdict = "could not all be examined"
        else:
            verdict = "hold" if statuses == {"holds"} else "are not refuted"
        lines = [f"  {name:<10} {finding}" for name, finding in self._findings.items()]
        return "\n".join([f"The paper's hypotheses {verdict}.", *lines])
