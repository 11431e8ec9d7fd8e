"""A normaliser's records in checkpoints of versions 1 and 2, as the states of today's phases."""

from typing import Any

from torchgeowalk.sampling import migration


def upgrade(records: dict[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    phases = migration.upgrade(records)
    if "rehearsal" not in records:
        return phases
    stages, latest = records["rehearsal"], "rehearsal"
    schedule = [
        (migration.upgrade_target(old), migration.upgrade_tuning(tuning), steps) for old, tuning, steps in stages
    ]
    state: dict[str, Any] = {"schedule": schedule, "population": None}
    targets = [stage[0] for stage in schedule]
    if "rounds" in records:
        walkers, rounds = records[latest := "rounds"]
        state |= {"walkers": walkers, "round_walkers": walkers, "rounds": rounds}
    if "rounds/crossing" in records:
        stage, population = records[latest := "rounds/crossing"]
        state |= {"stage": stage, "population": migration.upgrade_population(population)}
    # With no stages there is no telling which way the path went, and its rounds are only draws, which cost little.
    if targets:
        phases["estimate/backwards" if targets[0]["bump"] else "estimate"] = latest, state
    return phases
