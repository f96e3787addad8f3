"""Faults that leave a simulated result right but make the hardware's unpredictable."""

from cdnasim.checks.lds_races import LdsRaces
from cdnasim.checks.selection import Check
from cdnasim.checks.wait_counters import WaitCounters
from cdnasim.checks.wait_states import WaitStates

__all__ = ["Check", "LdsRaces", "WaitCounters", "WaitStates"]
