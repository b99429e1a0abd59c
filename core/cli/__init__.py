"""The command line, which turns a Hydra config into a `Trainer`."""
