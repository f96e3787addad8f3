"""Compiles the kernels whenever a wheel is built, editable ones included."""

import subprocess
import sys
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        subprocess.run([sys.executable, "-m", "toolchain"], cwd=self.root, check=True)
        for kind in ("hsaco", "json"):
            build_data["artifacts"].append(f"/backend/wavepair/code_objects/*.{kind}")
