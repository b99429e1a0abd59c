"""Train a model: `python -m core.train`. See `--help`."""

from core.cli.exit_codes import exit_on_signals


def main() -> None:
    exit_on_signals()  # before the other imports, so that an early Ctrl-C prints no traceback
    from core.cli.main import run_command, train_job

    run_command(train_job)


if __name__ == "__main__":
    main()
