"""pluggy's ordering options, wrappers, and hook specifications that plugins add."""

import pytest

import core
from core.testing import At, Crash, crash, tiny_trainer


def create_recorder(calls, label, **options):
    class Recorder:
        @core.hookimpl(**options)
        def on_start(self):
            calls.append(label)

    return Recorder()


class Wrapper:
    at = (1,)

    def __init__(self, calls):
        self.calls = calls

    @core.hookimpl(wrapper=True)
    def on_start(self, state):
        self.calls.append(f"enter {state}")
        results = yield
        self.calls.append("exit")
        return results

    @core.hookimpl(wrapper=True)
    def on_step(self):
        try:
            return (yield)
        except Crash as error:
            self.calls.append(str(error))
            raise

    @core.hookimpl
    def save_state(self):
        return "own state"


def test_tryfirst_and_trylast_override_the_listed_order_and_keep_it_among_themselves(tmp_path):
    calls, last, first = [], {"trylast": True}, {"tryfirst": True}
    options = [last, {}, first, last, first, {}]
    tiny_trainer(tmp_path, *(create_recorder(calls, i, **each) for i, each in enumerate(options)), duration=1).fit()
    assert calls == [2, 4, 1, 5, 0, 3]


def test_wrapper_surrounds_other_plugins_and_receives_its_own_state(tmp_path):
    calls = []
    for duration in (1, 2):
        plugins = create_recorder(calls, "before"), Wrapper(calls), create_recorder(calls, "after")
        tiny_trainer(tmp_path, *plugins, duration=duration).fit()
    assert calls == ["enter None", "before", "after", "exit", "enter own state", "before", "after", "exit"]


def test_error_passes_through_wrapper_and_names_the_plugin_that_raised_it(tmp_path):
    calls = []
    with pytest.raises(Crash) as raised:
        tiny_trainer(tmp_path, Wrapper(calls), At(1, crash)).fit()
    assert calls[-1] == "at step 1"
    assert raised.value.__notes__ == ['Raised by the plugin "at" in on_step.']


def test_request_inside_wrapper_is_attributed_to_the_inner_plugin(tmp_path):
    assert tiny_trainer(tmp_path, Wrapper([]), At(1, lambda run: run.request_stop())).fit()["stopped_by"] == "at"


class VoteSpecs:
    @core.hookspec
    def vote(self, step): ...


class Poll:
    hookspecs = VoteSpecs
    at = (2,)

    @core.hookimpl
    def on_step(self, run):
        self.votes = run.hooks.vote(step=run.step)


class Voter:
    def __init__(self, factor):
        self.factor = factor

    @core.hookimpl
    def vote(self, step):
        return self.factor * step


def test_plugin_adds_hook_for_plugins_listed_before_and_after_it(tmp_path):
    tiny_trainer(tmp_path, Voter(10), poll := Poll(), Voter(100), duration=2).fit()
    assert poll.votes == [20, 200]


def test_implementation_without_specification_is_rejected(tmp_path):
    with pytest.raises(core.UsageError, match="implements vote, which is not a hook"):
        tiny_trainer(tmp_path, Voter(1))


def test_wrapper_that_is_not_a_generator_is_rejected(tmp_path):
    with pytest.raises(core.UsageError, match="a generator if, and only if"):
        tiny_trainer(tmp_path, create_recorder([], "wrapper", wrapper=True))


def test_object_without_hooks_is_rejected(tmp_path):
    with pytest.raises(core.UsageError, match=r'"object" has no method that is marked with @core\.hookimpl'):
        tiny_trainer(tmp_path, object())


def test_subclass_of_plugin_protocol_keeps_default_attributes(tmp_path):
    class Typed(core.Plugin):
        every = 2

        @core.hookimpl
        def on_step(self, run):
            run.request_stop()

    summary = tiny_trainer(tmp_path, Typed()).fit()
    assert (summary["stopped_by"], summary["step"]) == ("typed", 2)


def test_sample_computes_no_loss(tmp_path):
    calls = []

    class Task(core.Supervised):
        def losses(self, batch, outputs, training):
            calls.append(self.split)
            return super().losses(batch, outputs, training)

    with tiny_trainer(tmp_path, task=Task(core.testing.tiny_model()), plan="eager") as trainer:
        calls.clear()
        assert trainer.run.sample("val")["output"].shape[1] == 3
        assert calls == []
        trainer.evaluate()
        assert set(calls) == {"val"}


def test_specname_and_default_parameters_are_called_once_with_their_arguments(tmp_path):
    calls = []

    class Renamed:
        @core.hookimpl(specname="on_start")
        def record_start(self, run, state="default"):
            calls.append((run.step, state))

    tiny_trainer(tmp_path, Renamed(), duration=1).fit()
    assert calls == [(0, None)]


class Finisher:
    has_finished = False

    @core.hookimpl
    def on_finish(self):
        self.has_finished = True


def test_on_finish_wrapper_that_fails_before_yield_does_not_skip_other_plugins(tmp_path):
    class FailingWrapper:
        @core.hookimpl(wrapper=True)
        def on_finish(self, run):
            crash(run)
            yield

    with pytest.raises(Crash):
        tiny_trainer(tmp_path, FailingWrapper(), finisher := Finisher(), duration=1).fit()
    assert finisher.has_finished


def test_only_plugins_before_a_failed_start_are_finished(tmp_path):
    class FailingStart:
        @core.hookimpl
        def on_start(self, run):
            crash(run)

    with pytest.raises(Crash):
        tiny_trainer(tmp_path, before := Finisher(), FailingStart(), after := Finisher()).fit()
    assert (before.has_finished, after.has_finished) == (True, False)


def test_generator_without_wrapper_option_is_rejected(tmp_path):
    class Unmarked:
        @core.hookimpl
        def on_start(self):
            yield

    with pytest.raises(core.UsageError, match="wrapper=True"):
        tiny_trainer(tmp_path, Unmarked()).fit()
