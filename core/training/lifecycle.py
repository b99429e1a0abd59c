"""Starts and finishes the plugins of a launch, and records its status in `summary.json`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress

from core.hooks.manager import PluginManager
from core.hooks.registration import PluginRegistration
from core.storage.atomic import write_json
from core.training.run import Run
from core.training.state import RunState


@contextmanager
def run_plugins(run: Run, state: RunState, plugins: PluginManager, states: Mapping[str, object]) -> Iterator[None]:
    """Call `on_start` on entry, and `on_finish` on exit, however the block ends."""

    def write_summary() -> None:
        if run.is_chief:
            write_json(run.dir / "summary.json", run.summary())

    def record_finish_error(plugin: PluginRegistration, error: Exception) -> None:
        if state.error:
            run.say(f'The plugin "{plugin.name}" also failed to finish: {error}')
        state.status, state.error = "failed", state.error or error

    write_summary()
    try:
        plugins.start_plugins(run, states, is_resumed=state.is_resumed)
        yield
    except KeyboardInterrupt:
        state.status = "interrupted" if state.status == "running" else state.status
        raise
    except BaseException as error:
        state.status, state.error = "failed", error
        raise
    finally:
        first_error = state.error
        plugins.finish_plugins(run, record_finish_error)
        # Written last, so that a run whose status is "finished" has all its plugins' files.
        with suppress(OSError) if state.error else nullcontext():  # a full disk must not hide the first error
            write_summary()
        if state.error and not first_error:
            raise state.error
