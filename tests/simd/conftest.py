import sys
from pathlib import Path

# The NumPy reference and the reader of the vectors.
sys.path.append(str(Path(__file__).parent.parent / "quant"))
