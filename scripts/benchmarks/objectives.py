from problems.objectives import *  # noqa: F403
