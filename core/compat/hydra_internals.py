"""Private Hydra and OmegaConf APIs."""

import argparse
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn, JobStatus
from omegaconf import DictConfig


def parse_command_line() -> argparse.Namespace:
    """Parse `sys.argv` as Hydra does, into `overrides`, `multirun`, `config_dir`, `config_name` and other flags."""
    return get_args_parser().parse_known_intermixed_args()[0]


def disable_store_copies() -> None:
    """Hydra deep-copies its store at each lookup, 85 times for --help, although the store returns copies anyway."""
    ConfigStore.__deepcopy__ = lambda store, memo: store  # type: ignore[attr-defined]


def get_job_error(result: JobReturn) -> Any:
    """Return a failed job's exception, or None. The public property prints a message and raises."""
    return result._return_value if result.status == JobStatus.FAILED else None


def get_node_key(node: DictConfig) -> str:
    return node._get_full_key(None)
