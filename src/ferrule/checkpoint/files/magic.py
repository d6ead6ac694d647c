"""Names the files that people take for safetensors."""

from __future__ import annotations

PEEK_BYTES = 64

LFS_POINTER = (
    "a Git LFS pointer, not the file itself; run `git lfs pull` in its clone, "
    "or give the model's hub id"
)
_PICKLE = (
    "a PyTorch pickle. Loading one can run code, so Ferrule never does; "
    "use the model's safetensors files"
)
_WEB_PAGE = "a web page, probably saved by a failed download; download it again"
_SIGNATURES = {
    b"version https://git-lfs": LFS_POINTER,
    b"GGUF": "a GGUF file; Ferrule reads safetensors",
    b"PK\x03\x04": f"a zip archive, which is the form of {_PICKLE}",
    **{bytes([0x80, protocol]): _PICKLE for protocol in (2, 3, 4, 5)},
    b"\x89HDF": "an HDF5 (Keras) file; Ferrule reads safetensors",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    b"<!DOCTYPE": _WEB_PAGE,
    b"<!doctype": _WEB_PAGE,
    b"<html": _WEB_PAGE,
}


def identify(start: bytes) -> str | None:
    """What a file that begins with `start` is, with advice, to follow "X is"."""
    if start[4:9] == b"\0\0\0\0{":
        return None  # A safetensors header, whose length may spell any short signature.
    return next((kind for magic, kind in _SIGNATURES.items() if start.startswith(magic)), None)
