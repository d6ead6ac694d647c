"""What a user's mypy says about calls of Ferrule."""

import os
import re
import subprocess
import sys
from pathlib import Path

import ferrule
from tests.support import ROOT, need

PROGRAM = """\
import numpy as np
import ferrule

x = np.ones((32, 32), np.float32)
q: ferrule.Quantized = ferrule.quantize(x, "mxfp8")
rowwise, colwise = ferrule.quantize(x, "mxfp8", layout="both")
ferrule.quantize(x, "mxfp8", layout="rows")  # wrong
ferrule.quantize(x, "mxfp8", scale_layout="swizled")  # wrong
ferrule.quantise(x, "mxfp8")  # wrong
ferrule.quantize(x, "mxfp8", layout="both").dequantize()  # wrong
ferrule.to(x, "pytorch")  # wrong
ferrule.recipes.MX("e4m3", rule="ceil")  # wrong
"""


def test_mypy_finds_the_wrong_lines_and_no_others(tmp_path):
    need("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # The project's settings skip the frameworks, which would take minutes to read.
    options = ["--config-file", ROOT / "pyproject.toml", "--follow-imports", "silent"]
    printed = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "program.py"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(ferrule.__file__).parent.parent)},
        capture_output=True,
        text=True,
    ).stdout
    wrong = {str(i) for i, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(re.findall(r"program.py:(\d+): error", printed)) == wrong, printed
