from problems.volumes import *  # noqa: F403
