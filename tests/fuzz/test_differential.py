"""Compares generated combinations with an eager reference loop, and with an observed, interrupted run.

`FUZZ_START` and `FUZZ_COUNT` select a range of seeds. To reproduce one failure, set `FUZZ_START` to its seed.
"""

import os
import signal
from typing import NamedTuple

import keras
import numpy as np
import pytest

import core
from fuzz_combinations import DEFAULT_SEEDS, EPOCH_COUNT, STEP_COUNT, draw_combination
from fuzz_data import build_source, get_class_weights
from fuzz_models import build_loss, build_model, build_optimizer, list_metrics
from fuzz_reference import evaluate_model, train_model
from support import read_last_state, read_summary


class Tolerance(NamedTuple):
    weights: float
    """Relative to the norm of a variable's change in training, because the initial values would hide an error."""
    metrics: float
    """Relative to the metric. Both sides evaluate the same weights, so only one forward pass' rounding differs."""


TOLERANCES = {
    "float32": Tolerance(weights=2e-4, metrics=1e-5),
    "mixed_float16": Tolerance(weights=1e-2, metrics=2e-3),
    "mixed_bfloat16": Tolerance(weights=6e-2, metrics=1.5e-2),
}


class Observer:
    """Samples and rehearses both splits after every step, and requests the outputs of every evaluation."""

    every = 1

    def __init__(self):
        self.step_count = 0

    @core.hookimpl
    def on_step(self, run):
        self.step_count += 1
        for split in ("train", "val"):
            run.sample(split)
            with run.rehearsal(split) as run_step:
                run_step()

    @core.hookimpl
    def wants_outputs(self):
        return True

    @core.hookimpl
    def on_outputs(self, series):
        assert len(series["output"]) == len(series["target"])


class Interrupter:
    def __init__(self, step):
        self.at = [step]

    @core.hookimpl
    def on_step(self):
        signal.raise_signal(signal.SIGINT)


def list_seeds():
    if not {"FUZZ_START", "FUZZ_COUNT"} & os.environ.keys():
        return DEFAULT_SEEDS
    start = int(os.environ.get("FUZZ_START", "0"))
    return range(start, start + int(os.environ.get("FUZZ_COUNT", "1")))


def run_training(combination, run_dir, **settings):
    """Train new objects, as a new process would, and return the model and the summary."""
    model = build_model(combination, combination.precision if combination.uses_global_policy else "float32")
    task = core.Supervised(
        model,
        build_optimizer(combination),
        build_loss(combination),
        list_metrics(combination),
        class_weights=get_class_weights(combination),
    )
    data = core.Data(build_source(combination, "train"), val=build_source(combination, "val"))
    if combination.source in ("arrays", "shuffled_arrays", "unbatched_dataset"):
        settings["batch_size"] = combination.batch_size
    if not combination.uses_global_policy:
        settings["precision"] = combination.precision
    trainer = core.Trainer(
        task,
        data,
        run_dir=run_dir,
        seed=combination.seed,
        duration=f"{EPOCH_COUNT}ep",
        shuffle=combination.source == "shuffled_arrays",
        plan=combination.plan,
        microbatches=combination.microbatches,
        quiet=True,
        **settings,
    )
    return model, trainer.fit()


def assert_weights_match_reference(combination, actual_model, reference_model):
    initial_values = reference_model.get_weights()
    train_model(combination, reference_model)
    expected_values = reference_model.get_weights()
    changes = [np.linalg.norm(new - old) for new, old in zip(expected_values, initial_values, strict=True)]
    # The mean change is the floor, because the gradient of some variables is no more than rounding error.
    scales = [max(change, np.mean(changes)) if change else 0 for change in changes]
    for variable, expected, scale in zip(actual_model.weights, expected_values, scales, strict=True):
        error, limit = np.linalg.norm(variable.numpy() - expected), TOLERANCES[combination.precision].weights * scale
        assert error <= limit, f"{variable.path} differs from the reference by {error:.3g}, limit {limit:.3g}."


def assert_metrics_match_reference(combination, actual_model, reference_model, metrics):
    tolerance = TOLERANCES[combination.precision].metrics
    reference_model.set_weights(actual_model.get_weights())
    for name, (lower, upper) in evaluate_model(combination, reference_model, tie_margin=tolerance).items():
        actual = metrics[f"val/{name}"]
        is_close = lower * (1 - tolerance) <= actual <= upper * (1 + tolerance)
        assert is_close, f"val/{name} is {actual:.7g}, expected {lower:.7g} to {upper:.7g}."


def assert_observed_resumed_run_matches(combination, run_dir, expected_run_dir):
    # Only one launch observes and evaluates, because each launch traces its own functions.
    observer = Observer()
    settings = {launch: {"plugins": [], "eval_every": None} for launch in ("interrupted", "resumed")}
    settings[combination.observed_launch] = {"plugins": [observer], "eval_every": combination.eval_every}
    settings["interrupted"]["plugins"].append(Interrupter(combination.interrupt_step))
    with pytest.raises(KeyboardInterrupt):
        run_training(combination, run_dir, log_every=combination.log_every, **settings["interrupted"])
    assert read_summary(run_dir)["step"] == combination.interrupt_step
    run_training(combination, run_dir, log_every=combination.log_every, **settings["resumed"])
    assert observer.step_count > 0

    actual, expected = read_last_state(run_dir), read_last_state(expected_run_dir)
    differing_keys = sorted(key for key in actual | expected if actual.get(key) != expected.get(key))
    assert not differing_keys, "The last checkpoint differs from that of the uninterrupted, unobserved run."


@pytest.fixture(autouse=True)
def clear_keras_session():
    yield
    keras.backend.clear_session(free_memory=False)  # the root conftest.py collects garbage after each test


@pytest.mark.parametrize("seed", list_seeds())
def test_combination_matches_reference_and_resumes_identically(seed, tmp_path, subtests):
    combination = draw_combination(seed)
    print(combination)
    try:
        # With one evaluation, the best weights and metrics are those of the last step.
        model, summary = run_training(combination, tmp_path / "baseline", eval_every=None)
    except core.UsageError as error:
        if combination.couples_batch and combination.microbatches > 1 and "microbatch" in str(error):
            return
        raise
    assert (summary["step"], summary["examples"]) == (STEP_COUNT, EPOCH_COUNT * combination.train_count)

    reference_model = build_model(combination, combination.precision)
    if not combination.has_dropout:
        with subtests.test("weights"):
            assert_weights_match_reference(combination, model, reference_model)
    with subtests.test("metrics"):
        assert_metrics_match_reference(combination, model, reference_model, summary["metrics"])
    with subtests.test("resume"):
        assert_observed_resumed_run_matches(combination, tmp_path / "resumed", tmp_path / "baseline")
