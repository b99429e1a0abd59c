"""How a run was started."""

import shlex
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Origin:
    """The command line sets all fields. The defaults describe a script. `run.json` stores the fields by name."""

    command: str = field(default_factory=lambda: shlex.join(["python", *sys.orig_argv[1:]]))
    config: dict[str, Any] | None = None
    directory: Path = field(default_factory=Path.cwd)
    """The base of the config's relative paths."""
    import_paths: tuple[Path, ...] = ()
    """The directories of the user's modules."""
