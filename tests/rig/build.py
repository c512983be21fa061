"""Running nvcc only when something it reads has changed."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

from .toolkits import Toolkit


class Builder:
    def __init__(self, toolkit: Toolkit, folder: Path) -> None:
        self.toolkit = toolkit
        self.folder = folder
        self.version = toolkit.run(["--version"])
        folder.mkdir(parents=True, exist_ok=True)

    def make(self, name: str, flags: Sequence[str], inputs: Sequence[Path], headers: Sequence[Path] = ()) -> Path:
        """The file `name`, made by nvcc from `inputs`. It is kept while flags and the files' contents stay the same."""
        output = self.folder / name
        stamp = self.folder / f".{name}.hash"
        digest = hashlib.sha256(repr((self.version, self.toolkit, flags)).encode())
        for path in [*inputs, *headers]:
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        if not (output.exists() and stamp.exists() and stamp.read_text() == digest.hexdigest()):
            stamp.unlink(missing_ok=True)
            print(self.toolkit.run([*inputs, *flags, "-o", output]), end="", flush=True)
            stamp.write_text(digest.hexdigest())
        return output


def code_for(arch: int) -> list[str]:
    """Flags for machine code, which a GPU runs, and PTX, which the simulator runs."""
    return ["-gencode", f"arch=compute_{arch},code=[sm_{arch},compute_{arch}]"]
