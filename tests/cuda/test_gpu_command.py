import os
import subprocess
import sys
from pathlib import Path

from support import ROOT


def test_without_a_gpu_the_command_says_so_and_fails(no_driver):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        [ROOT / "scripts" / "gpu"], env={**os.environ, "PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "no usable GPU" in done.stderr and "passed" not in done.stdout + done.stderr
