"""Times one compute unit over executed instructions. See docs/reference/cycle-model.md."""

from cdnasim.timing.chip import deal, launch_overhead, makespan, resident_workgroups
from cdnasim.timing.compute_unit import Run, run
from cdnasim.timing.memory_path import Company
from cdnasim.timing.operations import Cause
from cdnasim.timing.parameters import CAUTIOUS, TABLES, Parameters, assumed, parameters
from cdnasim.timing.profile import Profile, matrix_spans, profile
from cdnasim.timing.trace import Trace, record

__all__ = [
    "CAUTIOUS",
    "TABLES",
    "Cause",
    "Company",
    "Parameters",
    "Profile",
    "Run",
    "Trace",
    "assumed",
    "deal",
    "launch_overhead",
    "makespan",
    "matrix_spans",
    "parameters",
    "profile",
    "record",
    "resident_workgroups",
    "run",
]
