"""Runs a target under atheris. Arguments are libFuzzer's, such as -max_total_time=60."""

import sys
import tempfile
from pathlib import Path


def fuzz(target, seeds, words):
    """`target` takes bytes, and any exception that it lets out is a finding."""
    import atheris

    for name, module in [*sys.modules.items()]:
        if name.startswith("ferrule."):
            for value in vars(module).values():
                members = vars(value).values() if isinstance(value, type) else [value]
                for member in members:
                    if hasattr(member, "__code__") and member.__module__ == name:
                        atheris.instrument_func(member)
    folder = Path(tempfile.mkdtemp(prefix="ferrule-fuzz-"))
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(seed)
    spelled = ("".join(f"\\x{byte:02x}" for byte in word.encode()) for word in words)
    (folder / "words").write_text("".join(f'"{word}"\n' for word in spelled))
    options = [f"-dict={folder / 'words'}", f"-artifact_prefix={folder}/", "-timeout=10"]
    atheris.Setup([sys.argv[0], *options, *sys.argv[1:], str(folder / "corpus")], target)
    atheris.Fuzz()
