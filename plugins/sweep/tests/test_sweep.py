import contextlib
import tempfile
from importlib.metadata import entry_points
from pathlib import Path

import pytest

import core.testing
from core.cli import config_store
from hooktrain_sweep import Fork, Search, fork, space
from hooktrain_sweep.journal import open_study
from hooktrain_sweep.pruning import Pruner
from hooktrain_sweep.study import Study


def parse_axis(text):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    return space.parse_axis(OverridesParser.create().parse_override(f"key={text}"))


def create_journal(directory, *other_trials):
    """A study with a finished trial for each of `other_trials`, which lists its losses, and then a running one."""
    path = directory / "search.jsonl"
    study = open_study(path)
    for losses in other_trials:
        trial = study.ask()
        for count, loss in enumerate(losses, 1):
            trial.report(loss, count)
        study.tell(trial, losses[-1])
    return path, study.ask().number


def create_pruner(journal, number, rule="halving", after=1, reduction=3):
    return Pruner(journal, number, rule, after, reduction)


class TestConformance(core.testing.Conformance):
    @pytest.fixture(autouse=True)
    def journals(self, tmp_path_factory):
        self.directory = tmp_path_factory.mktemp("journals")

    def plugin(self):
        return create_pruner(*create_journal(Path(tempfile.mkdtemp(dir=self.directory)), [9, 0]), after=2)

    def test_is_installed_with_the_defaults_of_its_constructor(self):
        """The search attaches the pruner. What is installed is a launcher and a sweeper."""
        import yaml

        (entry,) = entry_points(group=config_store.OPTION_GROUP, name="sweep")
        assert config_store.list_distribution_options(entry) == ["hydra/launcher=fork", "hydra/sweeper=search"]
        for plugin_class, option in ((Fork, "launcher/fork"), (Search, "sweeper/search")):
            defaults = yaml.safe_load(
                Path(fork.__file__).with_name("conf").joinpath(f"hydra/{option}.yaml").read_text()
            )
            assert vars(plugin_class()) == {
                k: x for k, x in defaults.items() if k not in ("_target_", "strategy", "params")
            }


# The tiny run is evaluated at steps 7, 14 and 21, with losses between 0 and 9.
@pytest.mark.parametrize(
    ("other_trials", "settings", "last_step"),
    [
        ([[0]], {}, 7),
        ([[9], [9]], {}, 21),
        ([[0], [9], [9], [9], [9]], {}, 21),  # second of six is in the best third
        ([[0], [9], [9], [9]], {}, 7),
        ([[9, 0]], {"reduction": 2}, 14),
        ([[9, 0]], {"reduction": 3}, 21),  # the second evaluation is no rung
        ([[9, 9, 0]], {}, 21),
        ([[0, 0]], {"after": 2}, 14),
        ([[9, 0], [9, 0], [0, 9]], {"rule": "median"}, 14),
    ],
)
def test_trial_stops_at_first_failed_rung(tmp_path, other_trials, settings, last_step):
    summary = core.testing.tiny_trainer(
        tmp_path / "run", create_pruner(*create_journal(tmp_path, *other_trials), **settings)
    ).fit()
    assert (summary["step"], summary["status"]) == (last_step, "finished" if last_step == 21 else "stopped")


def test_pruning_decision_is_repeated_after_crash(tmp_path):
    class CrashAfterDecision:
        @core.hookimpl
        def on_evaluate(self, run):
            core.testing.crash(run)

    journal_and_number = create_journal(tmp_path, [0])
    with contextlib.suppress(core.testing.Crash):
        core.testing.tiny_trainer(tmp_path / "run", create_pruner(*journal_and_number), CrashAfterDecision()).fit()
    assert core.testing.tiny_trainer(tmp_path / "run", create_pruner(*journal_and_number)).fit()["step"] == 7


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,'b c',[1,2],null", {"a", "'b c'", "[1,2]", "null"}),
        ("range(2,9,3)", {"2", "5", "8"}),
        ("range(3,0,-1)", {"1", "2", "3"}),
        ("range(0.1,0.35,0.1)", {"0.1", "0.2", "0.3"}),
        ("tag(log,int(interval(1,4)))", {"1", "2", "3", "4"}),
    ],
)
def test_finite_space_is_exhausted_without_duplicates_across_restarts(tmp_path, text, values):
    axes = {"key": parse_axis(text)}
    proposed = [Study(tmp_path / "search.jsonl", axes, []).propose_choice("tpe", 1, 0)["key"] for _ in values]
    assert set(proposed) == values and axes["key"].count_values() == len(values)


def test_log_scale_samples_decades_evenly(tmp_path):
    study = Study(tmp_path / "search.jsonl", {"key": parse_axis("tag(log,interval(1e-6,1))")}, [])
    values = [float(study.propose_choice("random", 0, 0)["key"]) for _ in range(40)]
    assert 12 <= sum(value < 1e-3 for value in values) <= 28


@pytest.mark.parametrize("text", ["tag(log,interval(0,1))", "tag(lgo,interval(1,2))", "interval(2,1)", "range(0)"])
def test_invalid_space_is_rejected(text):
    with pytest.raises(core.UsageError, match="key="):
        parse_axis(text)


@pytest.mark.parametrize(
    ("n_jobs", "trials", "threads", "gpus", "expected"),
    [
        (None, 20, None, "", [(1, None)] * 8),
        (None, 3, None, "-1", [(2, None)] * 3),
        (None, 20, 4, "", [(4, None)] * 2),
        (None, 20, None, "3,5", [(4, "3"), (4, "5")]),
        (4, 20, None, "3,5", [(2, "3"), (2, "5")] * 2),
        (2, 20, None, "0,1,2,3", [(4, "0,1"), (4, "2,3")]),
    ],
)
def test_slots_divide_eight_cpus_and_the_gpus(monkeypatch, n_jobs, trials, threads, gpus, expected):
    monkeypatch.setattr(fork, "count_cpus", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    slots = Fork(n_jobs).slots(trials, threads)
    assert [(slot.threads, slot.environment.get("CUDA_VISIBLE_DEVICES")) for slot in slots] == expected
