"""Converts Hydra's errors to `UsageError`s that suggest a fix, and quotes override values."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from core.cli import config_store
from core.common.errors import UsageError, unknown
from core.compat.hydra_internals import get_node_key


@contextmanager
def translate_hydra_errors() -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        raise _explain_missing_option(error) from None
    except MissingMandatoryValue as error:
        raise UsageError(f"{error.full_key} is required. Add {error.full_key}=... to the command.") from None
    except OverrideParseException as error:
        raise UsageError(f'Cannot parse "{error.override}". An override is key=value, with text in quotes.') from None
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _explain_missing_key(error) or UsageError(str(error).strip() or str(error.__cause__)) from None
    except RuntimeError as error:
        if not str(error).startswith("Unknown plugin class"):
            raise
        raise UsageError(f"{error}. Only hydra/sweeper=grid and search can use hooktrain's launchers.") from None


def quote_value(text: str) -> str:
    """Return `text` as a string value in an override."""
    if re.fullmatch(r"[\w./-]*[a-z/][\w./-]*", text, re.ASCII) and isinstance(_parse_value(text), str):
        return text
    return '"' + re.sub(r'(\\*)("|$)', lambda m: 2 * m[1] + ('\\"' if m[2] else ""), text) + '"'


def repair_override(override: str) -> str:
    """Quote a value that is clearly a string but that Hydra's grammar rejects, such as a non-ASCII path."""
    key, _, value = override.partition("=")
    if key == "run_dir" and value.isdigit():
        return f"{key}={quote_value(value)}"
    if key == "plugins":
        return f"+{override}"  # no plugin is on by default, so there is nothing to override
    if re.fullmatch(r"(?![a-z]+\()[^\[\]{}'\",]+", value) and _parse_value(value) is NotImplemented:
        return f"{key}={quote_value(value)}"
    return override


def _parse_value(text: str) -> object:
    try:
        return OverridesParser.create().parse_override(f"key={text}").value()
    except HydraException:
        return NotImplemented


def _explain_missing_option(error: MissingConfigException) -> UsageError:
    group, _, name = (error.missing_cfg_file or "").rpartition("/")
    choices = error.options or config_store.list_options(group)
    if group == "plugins":
        return unknown(f'No plugin "{name}" is installed.', name, choices, "Installed")
    return unknown(f'There is no {group or "config"} "{name}".', name, choices)


def _explain_missing_key(error: Exception) -> UsageError | None:
    match = re.match(r"Could not override '([^']+)'", str(error))
    if match is None:
        return None
    key = match[1]
    node = getattr(error.__cause__, "parent_node", None)
    if node is None or key in ("experiment", "cluster"):
        return UsageError(f"{key} is a group that has no default. Select an option with +{key}=...")
    parent_key, name = get_node_key(node), str(error.__cause__.key)  # type: ignore[union-attr]
    if parent_key == "plugins":
        return UsageError(f"{key} is a setting of a plugin that is not enabled. Add it to '+plugins=[{name}]'.")
    choices = [str(each) for each in node if each not in ("_target_", "hydra")]
    usage_error = unknown(f"{key} is not a key of the config.", name, choices, f"Keys of {parent_key or 'the config'}")
    if parent_key in ("data", "model", "task", "optimizer") and not str(node.get("_target_", "")).startswith("core."):
        return UsageError(f"{usage_error}\nTo pass an argument that is not listed, write +{key}=...")
    return usage_error
