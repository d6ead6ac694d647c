"""What the first release saved still opens, and what it computed has not changed."""

import io
import json
import pickle
import pickletools
import re
import subprocess
import tarfile

import numpy as np
import pytest

import ferrule
from tests.quant.vectors import assert_same_bits, host
from tests.sources.support import need_program, rms_norm_reference
from tests.support import ROOT, need, run_python

torch = need("torch")
make = need("tests.data.v1.make")
EXPECTED = json.loads((make.HERE / "expected.json").read_text())
COPY = ferrule.kernel("v1::copy(x: T[n]) -> (y: T[n])")
X = make.values(32, 32)


def assert_whole(saved, x):
    """Everything in the file is what today's code makes of `x`."""
    fresh = make.tensors(x)
    assert saved["tensors"].keys() == fresh.keys()
    for name, q in saved["tensors"].items():
        assert (repr(q), q.recipe) == (repr(fresh[name]), fresh[name].recipe)
        for part in ("data", "scale", "amax", "global_scale", "global_divisor"):
            found, wanted = getattr(q, part), getattr(fresh[name], part)
            assert type(found) is type(wanted), (name, part)
            if wanted is not None:
                assert_same_bits(host(found), host(wanted), f"{name}: {part}")
        assert_same_bits(host(q.dequantize()), host(fresh[name].dequantize()), name)
    state = make.DELAYED.update(make.DELAYED.init(), 0.5)
    assert_same_bits(host(saved["state"].multiplier), state.multiplier)
    assert_same_bits(host(saved["state"].history), state.history)


def unpacked(name, folder):
    with tarfile.open(make.HERE / name) as archive:
        archive.extractall(folder, filter="data")
    return folder


def test_a_pickle_opens():
    saved = pickle.loads((make.HERE / "numpy.pickle").read_bytes())
    assert_whole(saved, X)
    assert {name: saved[name] for name in make.descriptions()} == make.descriptions()
    assert saved["kernels"][0] is COPY and saved["kernels"][1].name == COPY.name


def test_torch_loads_tensors_and_states_as_weights():
    assert_whole(torch.load(make.HERE / "tensors.pt", weights_only=True), torch.from_numpy(X))


def test_a_new_process_finds_every_public_name_where_old_pickles_look():
    source = f"""
        import json, pickle
        for public, module in json.load(open({str(make.HERE / "modules.json")!r})).items():
            package, _, name = public.rpartition(".")
            found = [pickle.loads(f"c{{m}}\\n{{name}}\\n.".encode()) for m in (module, package)]
            assert found[0] is found[1], public
    """
    run_python(source)


def test_torch_loads_recipes():
    assert torch.load(make.HERE / "recipes.pt", weights_only=False) == make.descriptions()


def test_an_exported_program_runs_in_a_new_process():
    source = """
        import torch
        from tests.data.v1 import make

        make.Step()(*make.step_inputs("meta"))  # Registers the operators.
        inputs = make.step_inputs()
        wanted_q, wanted_state = make.Step()(*inputs)
        q, state = torch.export.load(make.HERE / "step.pt2").module()(*inputs)
        assert repr(q) == repr(wanted_q) and torch.equal(q.dequantize(), wanted_q.dequantize())
        assert torch.equal(state.history, wanted_state.history)
    """
    if torch.__version__ < "2.13":
        pytest.skip("torch 2.13 saved the program, and older versions cannot read E8M0")
    run_python(source)


def test_the_operators_keep_their_names_and_schemas():
    assert make.operators() == EXPECTED["operators"]


def test_the_recipes_keep_their_bits():
    assert make.bits() == EXPECTED["bits"]


def test_the_converter_keeps_its_bits(tmp_path):
    assert make.converted(tmp_path) == EXPECTED["converted"]


def test_checkpoints_open(tmp_path):
    folders = list(unpacked("checkpoints.tar.xz", tmp_path).iterdir())
    assert {f.name: make.digest(*make.read_model(f)) for f in folders} == EXPECTED["checkpoints"]
    assert all(ferrule.checkpoint.check(folder).ok for folder in folders)


def test_a_library_built_against_its_header_loads(tmp_path):
    header = unpacked("include.tar.xz", tmp_path) / "include"
    source, library = tmp_path / "rms_norm.cc", tmp_path / "librms_norm.so"
    example = (ROOT / "examples" / "rms_norm" / "rms_norm.cc").read_text()
    signature = "v1::rms_norm(x: float32[m, n], w: float32[n], eps: float) -> (y: float32[m, n])"
    export = f'FERRULE_KERNEL(rms_norm, rms_norm, "cpu", "{signature}");'
    lines = ("#include <ferrule/kernel.h>", example, export)
    source.write_text("\n".join(lines))
    abi = need("tvm_ffi.libinfo").include_paths()
    includes = [f"-I{folder}" for folder in (header, *abi)]
    command = [need_program("c++"), "-std=c++17", "-shared", "-fPIC", *includes]
    subprocess.run([*command, source, "-o", library], check=True)
    kernel = ferrule.load(library).rms_norm
    x, w = make.values(4, 32), make.values(32)
    np.testing.assert_allclose(kernel(x, w, 1e-6), rms_norm_reference(x, w, 1e-6), rtol=1e-5)


def everything():
    state = make.DELAYED.update(make.DELAYED.init(), 0.5)
    saved = {"tensors": make.tensors(X), "state": state, "kernel": COPY}
    return {**saved, "function": ferrule.fake_quantize, **make.descriptions()}


def test_new_pickles_name_only_public_modules_and_open():
    content = pickle.dumps(everything())
    texts = {argument for _, argument, _ in pickletools.genops(content)}
    modules = {text for text in texts if isinstance(text, str) and text.startswith("ferrule")}
    assert modules == {"ferrule", "ferrule.recipes"}
    assert_whole(pickle.loads(content), X)


def test_torch_loads_what_is_saved_today_as_weights():
    x, file = torch.from_numpy(X), io.BytesIO()
    state = make.DELAYED.update(make.DELAYED.init(like=x), 0.5)
    torch.save({"tensors": make.tensors(x), "state": state, "recipes": make.RECIPES}, file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_whole(saved, x)
    assert saved["recipes"] == make.RECIPES


@pytest.mark.parametrize("value", [make.tensors(X)["mxfp8"], make.DELAYED.init(), make.DELAYED])
def test_a_later_version_is_refused(value):
    content = pickle.dumps(value, protocol=0)
    assert b"Vversion\n" in content
    later = re.sub(rb"(Vversion\np\d+\n)I2\n", rb"\1I3\n", content)
    with pytest.raises(ferrule.Error, match="format version 3, but this Ferrule reads up to"):
        pickle.loads(later)
