"""Parallel trials, Optuna search and pruning."""

from hooktrain_sweep.fork import Fork
from hooktrain_sweep.search import Search

__all__ = ["Fork", "Search"]
