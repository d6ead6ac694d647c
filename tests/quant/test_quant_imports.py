"""Waiting for the frameworks must not disturb a program's own imports."""

from support import run_python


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
