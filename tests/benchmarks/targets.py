"""Performance targets, and the table that compares measurements with them."""

from typing import NamedTuple

from harness import print_row, print_table_header

WORKLOAD_LABELS = {
    "steps": "Training steps, the six models",
    "unseen": "The same on models that nothing was tuned on",
    "pipeline": "Training from `tf.data`",
    "evaluation": "Evaluation",
    "prediction": "Prediction",
    "monitoring": "`tb`, `ckpt` and the terminal over 30 s",
    "every step": "A plugin called at every step",
    "default job": "The default job, start to exit",
    "five epochs": "Five epochs of `mlp128`, start to exit",
    "grid": "A grid sweep",
    "search": "The same with pruning",
    "long run": "Ten times the steps",
}


class TargetResult(NamedTuple):
    measured: str
    target: str
    is_met: bool


def check_at_least(value, target, unit):
    return TargetResult(f"{value:.2f}{unit}", f"≥ {target}", value >= target)


def check_at_most(value, target, unit):
    return TargetResult(f"{value:.2f}{unit}", f"≤ {target}", value <= target)


def print_results(results):
    """Print `results`, which maps keys of `WORKLOAD_LABELS` to lists of `TargetResult`."""
    print_table_header("Targets", "Work", "Measured", "Target", "Met")
    for key in filter(results.get, WORKLOAD_LABELS):
        for index, result in enumerate(results[key]):
            label = "" if index else WORKLOAD_LABELS[key]
            print_row(label, result.measured, result.target, "yes" if result.is_met else "**no**")
