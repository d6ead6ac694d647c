"""Waiting for the frameworks must not disturb a program's own imports."""

from tests.support import need, run_python


def test_other_modules_and_versions_of_those_names_still_import(tmp_path):
    (tmp_path / "paddle.py").write_text("SPEED = 3")
    (tmp_path / "jax.py").write_text("class Array: ...")
    source = """
        import copy, importlib, importlib.util, logging, pickle, sys
        logging.basicConfig(stream=sys.stdout)

        class AsksAllOthers:
            def find_spec(self, *args):
                specs = (f.find_spec(*args) for f in sys.meta_path if f is not self)
                return next(filter(None, specs), None)

        sys.meta_path.insert(0, AsksAllOthers())
        import ferrule.quant.quantized
        spec = importlib.util.find_spec("paddle")
        assert pickle.loads(pickle.dumps(spec)).origin == copy.deepcopy(spec).origin
        import jax, paddle
        assert importlib.reload(paddle).SPEED == 3
        assert type(paddle.__loader__).__name__ == "SourceFileLoader"
    """
    printed = run_python(source, cwd=tmp_path)
    assert "this version of jax" in printed and "paddle" not in printed


def test_the_import_hook_stays_only_while_a_framework_is_awaited():
    need("torch"), need("jax")
    source = """
        import sys
        import numpy as np, ferrule

        def hooks():
            return [f for f in sys.meta_path if getattr(f, "__module__", "").startswith("ferrule")]

        assert not hooks()
        q = ferrule.quantize(np.ones(32, np.float32), "mxfp8")
        assert len(hooks()) == 1
        import jax, torch
        assert not hooks() and len(jax.tree.leaves(q)) == 2
    """
    run_python(source)
