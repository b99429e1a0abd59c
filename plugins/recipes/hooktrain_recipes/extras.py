"""Locates and reads the data files in the packages that the extras install."""

import importlib.util
from pathlib import Path

import core


def find_package_directory(package: str, extra: str) -> Path:
    """Locate a package without importing it.

    Args:
        package: Name of the top-level package.
        extra: The extra of this distribution that installs it, for the error message.

    Returns:
        The package's directory.

    Raises:
        UsageError: The package is not installed.
    """
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise core.UsageError(
            f"This dataset is read from the package {package}, which is not installed.\n"
            f"Run pip install './plugins/recipes[{extra}]', or set data.path."
        )
    return Path(spec.origin).parent


def read_lines(path: Path) -> list[str]:
    """Read a UTF-8 text file.

    Args:
        path: The file. A leading `~` is expanded.

    Returns:
        Its lines, without line endings.

    Raises:
        UsageError: The file cannot be read or decoded.
    """
    try:
        return path.expanduser().read_text(encoding="utf-8").splitlines()
    except (OSError, UnicodeDecodeError) as error:
        raise core.UsageError(f"Cannot read {path}: {error}. Check data.path.") from None
