"""Checks a recording that a real server made."""

import json
import os
import subprocess
import sys


def check_replay(folder, arch="gfx950"):
    """Replays it in the simulator, and returns the report of `wavepair bench`."""
    command = [sys.executable, "-m", "wavepair", "bench", folder, "--max-error=5%", "--json"]
    environment = os.environ | {"WAVEPAIR_SIMULATE": arch}
    finished = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = json.loads(finished.stdout)
    assert len({each["layer"] for each in report["layers"]} - {""}) > 1
    for each in report["layers"]:
        assert 0 < each["errors"]["wavepair"] < 0.004 < each["errors"]["wavepair_int8"] < 0.1
    assert report["advice"]["error"] <= 0.05 and report["advice"]["cost"] > 0
    return report
