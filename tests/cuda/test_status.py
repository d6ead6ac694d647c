"""Results of the real NCCL and CUDA runtime, none of which needs a device or a network."""

import csv
import ctypes
import pickle
import re
import sys

import pytest

import ferrule
from ferrule import Code
from ferrule.cuda.errors import from_result, from_torch
from tests.cuda.stand_in import cuda_headers, package_path
from tests.support import missing


def _loaded(library):
    try:
        return library()
    except ferrule.Error as error:
        return missing(str(error))


@pytest.fixture(scope="module")
def nccl():
    return _loaded(ferrule.cuda.nccl)


@pytest.fixture(scope="module")
def runtime():
    return _loaded(ferrule.cuda.runtime)


def bare(system, number):
    return from_result(system, number, None, None, None, None)


def test_a_failing_nccl_call_says_what_where_and_why(nccl):
    with pytest.raises(ferrule.NcclError) as caught:
        line = sys._getframe().f_lineno + 1
        nccl.call("ncclGroupEnd", note="closing")
    error = caught.value
    assert (error.code, error.result, error.name) == (
        Code.FAILED_PRECONDITION,
        5,
        "ncclInvalidUsage",
    )
    assert (error.file, error.line, error.fatal) == (__file__, line, False)
    parts = (
        "invalid usage",
        "from ncclGroupEnd",
        "not in a group",
        "closing",
        f"{__file__}:{line}",
    )
    assert all(part in str(error) for part in parts), error
    assert isinstance(error, ferrule.Error)


def test_status_returns_the_error_and_success_is_none(nccl):
    error = nccl.status("ncclCommCount", None, ctypes.byref(ctypes.c_int()))
    assert (error.code, error.result, error.file) == (Code.INVALID_ARGUMENT, 4, __file__)
    assert "comm argument is NULL" in str(error)
    # NCCL still holds that message, which must not turn success into a failure.
    assert nccl.status("ncclGroupStart") is None
    assert nccl.call("ncclGroupEnd") is None
    assert nccl.error(0) is None


def test_in_progress_is_deferred_and_has_no_stale_cause(nccl):
    nccl.status("ncclGroupEnd")
    error = nccl.error(7)
    assert (error.code, error.name) == (Code.DEFERRED, "ncclInProgress")
    assert "group" not in str(error)


def test_errors_pickle_with_their_notes(nccl):
    error = nccl.status("ncclGroupEnd", note="closing")
    error.add_note("on rank 3")
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert copy.__notes__ == ["on rank 3"]


def test_the_runtime_reports_a_missing_driver(runtime, no_driver):
    with pytest.raises(ferrule.CudaError, match=r"^CUDA error: .*from cudaSetDevice") as caught:
        runtime.call("cudaSetDevice", 0)
    error = caught.value
    assert (error.result, error.name) == (35, "cudaErrorInsufficientDriver")
    assert (error.code, error.fatal) == (Code.FAILED_PRECONDITION, False)


def test_fatal_tells_a_lost_context_from_a_full_device(runtime):
    lost, full = runtime.error(700), runtime.error(2)
    assert (lost.code, lost.fatal, lost.name) == (Code.ABORTED, True, "cudaErrorIllegalAddress")
    assert (full.code, full.fatal) == (Code.RESOURCE_EXHAUSTED, False)
    assert "must restart" in str(lost) and "restart" not in str(full)


@pytest.mark.parametrize("number", [12345, -1, 2**31 - 1])
def test_unknown_numbers_still_format(nccl, runtime, number):
    for library, code in ((nccl, Code.INTERNAL), (runtime, Code.UNKNOWN)):
        error = library.error(number)
        assert (error.code, error.result, error.name) == (code, number, None)
        assert f" {number})" in str(error)


def test_codes_match_the_shared_table(shared_dir):
    with (shared_dir / "tables" / "status.csv").open() as file:
        rows = [
            row for row in csv.DictReader(file) if row["system"] in ("ncclResult_t", "CUresult")
        ]
    assert len(rows) > 100
    for row in rows:
        wanted = Code.DEADLINE_EXCEEDED if row["name"] == "ncclTimeout" else int(row["iree_number"])
        if number := int(row["number"]):
            assert bare(row["system"], number).code == wanted, row


def test_nccl_names_match_its_header():
    header = package_path("nvidia", "nccl/include/nccl.h").read_text()
    members = re.findall(r"(nccl\w+)\s*=\s*(\d+)", re.search(r"ncclSuccess[^}]*", header)[0])
    results = {int(number): name for name, number in members[1:] if name != "ncclNumResults"}
    assert len(results) >= 7
    assert {number: bare("ncclResult_t", number).name for number in results} == results


@pytest.mark.parametrize(
    ("system", "header", "prefix"),
    [("CUresult", "cuda.h", "CUDA_ERROR_"), ("cudaError_t", "driver_types.h", "cudaError")],
)
def test_what_the_headers_call_unrecoverable_is_fatal(system, header, prefix):
    text = (cuda_headers() / header).read_text()
    members = re.findall(rf"/\*\*((?:[^*]|\*(?!/))*)\*/\s*{prefix}\w+\s*=\s*(\d+)", text)
    said = {
        int(n) for about, n in members if re.search(r"terminated[\s*]+and[\s*]+relaunched", about)
    }
    assert 700 in said
    assert said <= {int(n) for _, n in members if int(n) and bare(system, int(n)).fatal}


def test_calls_that_do_not_fit_are_refused(nccl):
    with pytest.raises(ferrule.SignatureError, match="takes 2 arguments, but got 0"):
        nccl.call("ncclCommCount")
    with pytest.raises(ferrule.SignatureError, match="argument 1"):
        nccl.call("ncclCommCount", 1.5, None)
    with pytest.raises(ferrule.SignatureError, match="returns a string"):
        nccl.call("ncclGetErrorString", 1)
    with pytest.raises(ferrule.Error, match="has no symbol ncclNothing") as caught:
        nccl.call("ncclNothing")
    assert caught.value.code == Code.UNAVAILABLE


@pytest.mark.parametrize("number", range(1, 9))
def test_torchs_report_becomes_the_result_that_nccl_gave(nccl, number):
    text = nccl._describe(number)[1].decode()
    error = from_torch(
        RuntimeError(
            f"NCCL error in: /src/NCCLUtils.cpp:92, {text}, NCCL version 2.32.7\n"
            "ncclSomething: What torch adds.\nLast error:\nDuplicate GPU detected\n"
            "Exception raised from create at NCCLUtils.cpp:92 (most recent call first):\nframe #0"
        )
    )
    assert isinstance(error, ferrule.NcclError)
    assert (error.result, error.code) == (number, nccl.error(number).code)
    assert (error.file, error.line) == ("/src/NCCLUtils.cpp", 92)
    assert ("Duplicate GPU detected" in str(error)) == (error.code != Code.DEFERRED)
    assert text in str(error) and "frame #0" not in str(error)


@pytest.mark.parametrize(
    ("report", "code", "kept"),
    [
        ("[Rank 1] Watchdog caught collective operation timeout: Seq=3", 4, "Seq=3"),
        ("NCCL timeout in: a.cpp:1, timed out after 5s", 4, "after 5s"),
        ("NCCL Error 5: invalid usage", 9, "ncclInvalidUsage"),
        ("NCCL error: remote process exited, NCCL version 2.2\nRank 2 left", 14, "Rank 2 left"),
        ("NCCL error: something new, NCCL version 9.0", 13, "something new"),
    ],
)
def test_torchs_other_wordings(report, code, kept):
    error = from_torch(RuntimeError(report))
    assert error.code == code and kept in str(error)


def test_other_failures_of_torch_are_left_alone():
    assert from_torch(RuntimeError("Connection closed by peer")) is None
    error = bare("ncclResult_t", 5)
    assert from_torch(error) is error
