"""Stands in for AITER, which needs an AMD GPU. Only its attention functions work."""

from aiter.ops.mha import *  # noqa: F403
