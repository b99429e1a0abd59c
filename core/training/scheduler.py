"""Computes the steps at which logging, evaluation, phase changes and the end of the run trigger."""

from collections.abc import Sequence

from core.common.periods import NEVER, PeriodicTrigger, Span, parse_period, parse_periods, parse_seconds
from core.common.settings import Settings
from core.data.training_iterator import TrainingIterator
from core.tasks.phases import Phase
from core.tasks.schedules import Horizon
from core.training.state import RunState


class RunDuration:
    """The length of a run and of its phases."""

    def __init__(self, settings: Settings, phases: Sequence[Phase]) -> None:
        self._configured_ends = settings.get_end_points()
        self.end_points = self._configured_ends
        """The first of these to be reached ends the run. A caller that trains step by step replaces them."""
        self._phase_lengths = [parse_period(phase.duration) for phase in phases]

    def is_run_over(self, state: RunState) -> bool:
        last_phase_end = self.get_phase_end(state) if state.phase_index + 1 == len(self._phase_lengths) else []
        return state.stopped_by is not None or any(end.is_reached(state) for end in [*self.end_points, *last_phase_end])

    def is_phase_over(self, state: RunState) -> bool:
        """Return whether the current phase is over and another follows."""
        return state.phase_index + 1 < len(self._phase_lengths) and self.get_phase_end(state)[0].is_reached(state)

    def get_phase_end(self, state: RunState) -> list[Span]:
        """Return the end of the current phase, or nothing if the task has no phases."""
        lengths = self._phase_lengths[state.phase_index : state.phase_index + 1]
        return [Span(state.phase_start.get(length.unit, 0) + length.amount, length.unit) for length in lengths]

    def get_progress(self, state: RunState) -> float:
        """Return a fraction from 0 to 1. Phases with different units are weighted equally."""
        fractions = [end.count_periods(state) for end in self._configured_ends]
        if lengths := self._phase_lengths:
            index, length = state.phase_index, lengths[state.phase_index]
            weights = [each.amount if len({each.unit for each in lengths}) == 1 else 1 for each in lengths]
            done = (getattr(state, length.unit) - state.phase_start.get(length.unit, 0)) / length.amount
            fractions.append((sum(weights[:index]) + min(1, done) * weights[index]) / sum(weights))
        return min(1.0, max(fractions))

    def compute_horizon(self, iterator: TrainingIterator) -> Horizon:
        """Return the run's length for a schedule, counted from epoch 0 even if the run starts later."""
        per_epoch, skipped = iterator.get_steps_per_epoch(), iterator.skipped_steps
        ends = [(end.to_steps(per_epoch), end.unit) for end in self._configured_ends]
        lengths = [steps + skipped * (unit == "step") for steps, unit in ends if steps is not None]
        phase_steps = [each.to_steps(iterator.get_steps_per_epoch(i)) for i, each in enumerate(self._phase_lengths)]
        if phase_steps and all(phase_steps):
            lengths.append(skipped + sum(filter(None, phase_steps)))
        return Horizon(min(lengths, default=None), per_epoch)


class EventScheduler:
    """The triggers of one launch, which start counting at `state`."""

    def __init__(self, settings: Settings, duration: RunDuration, state: RunState) -> None:
        self.duration, self._first_step = duration, state.step
        log_periods = parse_periods(settings.log_every, "trainer.log_every")
        eval_periods = parse_periods(settings.eval_every, "trainer.eval_every")
        self.log_trigger = PeriodicTrigger(log_periods, (), state, is_resumed=state.is_resumed)
        self.eval_trigger = PeriodicTrigger(eval_periods, settings.eval_at, state, is_resumed=state.is_resumed)
        time_limits = [] if settings.max_time is None else [parse_seconds(settings.max_time, "trainer.max_time")]
        self._deadlines = [Span(state.clock.elapsed_at_launch + seconds, "elapsed") for seconds in time_limits]

    def is_time_limit_reached(self, state: RunState) -> bool:
        """Every launch runs at least one step, so that a job which is requeued repeatedly makes progress."""
        return state.step > self._first_step and any(deadline.is_reached(state) for deadline in self._deadlines)

    def get_steps_until_event(self, state: RunState) -> int:
        points = [*self.duration.end_points, *self.duration.get_phase_end(state), *self._deadlines]
        trigger_steps = [trigger.get_steps_until_due(state) for trigger in (self.log_trigger, self.eval_trigger)]
        return min(NEVER, *trigger_steps, *(point.get_steps_until(state) for point in points))
