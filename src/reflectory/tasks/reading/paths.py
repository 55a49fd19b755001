"""The files that a path or a pattern in params.yaml stands for."""

import glob
from pathlib import Path


def matching_files(pattern: str) -> list[str]:
    """As written, with ~ left in place. A file whose own name has brackets is no pattern."""
    if Path(pattern).expanduser().exists():
        return [] if Path(pattern).expanduser().is_dir() else [pattern]
    found = glob.glob(str(Path(pattern).expanduser()), recursive=True)  # noqa: PTH207
    return sorted(path for path in found if Path(path).is_file())
