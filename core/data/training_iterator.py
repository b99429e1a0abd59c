"""Iterates over the training data, where an epoch is one pass over each split of the current phase."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from core.common.errors import UsageError, unknown
from core.common.periods import Span
from core.data.blocks import BatchIterator, Block
from core.storage.checkpoint_format import Arrays, select_prefix


class TrainingIterator:
    """`phase_splits` lists the split names of each phase. An empty list stands for all splits."""

    def __init__(self, iterators: Mapping[str, BatchIterator], phase_splits: Sequence[Sequence[str]]) -> None:
        for name in (name for names in phase_splits for name in names if name not in iterators):
            raise unknown(f'A phase has a pass over "{name}", which is not a training split.', name, iterators)
        if not iterators:
            raise UsageError("The data has no training split.")
        self._iterators = iterators
        self._phase_splits = [list(names or iterators) for names in phase_splits or [()]]
        self._splits, self._split_index = self._phase_splits[0], 0
        self.batch_size, self._epoch = iterators[self.split].batch_size, int(iterators[self.split].epoch)
        self.skipped_steps = Span(self.epoch, "epoch").to_steps(self.get_steps_per_epoch()) or 0
        """The steps that `trainer.start_epoch` and `trainer.skip_examples` skip. The schedule starts there too."""

    @property
    def split(self) -> str:
        """The split that the next batch comes from."""
        return self._splits[self._split_index]

    @property
    def epoch(self) -> float:
        iterator, total = self._iterators[self.split], self.get_steps_per_epoch()
        if len(self._splits) == 1:
            return iterator.epoch + (self._epoch - int(iterator.epoch))
        if total is None or iterator.steps_per_epoch is None:
            return self._epoch
        done = sum(math.ceil(self._iterators[name].steps_per_epoch or 0) for name in self._splits[: self._split_index])
        return self._epoch + (done + iterator.epoch % 1 * iterator.steps_per_epoch) / total

    def get_steps_per_epoch(self, phase_index: int | None = None) -> float | None:
        """Return the epoch length of a phase, by default the current one. Only the last step can be a fraction."""
        splits = self._splits if phase_index is None else self._phase_splits[phase_index]
        lengths = [self._iterators[name].steps_per_epoch or 0 for name in splits]
        return sum(map(math.ceil, lengths[:-1])) + lengths[-1] if all(lengths) else None

    def set_phase(self, phase_index: int) -> None:
        """A phase with other splits starts a new epoch. A split that was left mid-pass later continues from there."""
        if (splits := self._phase_splits[phase_index]) != self._splits:
            self._epoch, self._split_index, self._splits = math.ceil(self.epoch), 0, splits

    def peek_block(self, max_steps: int) -> Block:
        return self._iterators[self.split].peek_block(max_steps)

    def advance(self, step_count: int) -> int:
        iterator = self._iterators[self.split]
        previous_epoch, example_count = int(iterator.epoch), iterator.advance(step_count)
        if int(iterator.epoch) > previous_epoch:
            completed_epochs, self._split_index = divmod(self._split_index + 1, len(self._splits))
            self._epoch += completed_epochs
        return example_count

    def get_state(self) -> Arrays:
        state = {f"{name}/{key}": x for name, each in self._iterators.items() for key, x in each.get_state().items()}
        return state | {"position": np.array([self._epoch, self._split_index])}

    def set_state(self, state: Arrays) -> None:
        self._epoch, self._split_index = state["position"].tolist()
        for name, iterator in self._iterators.items():
            iterator.set_state(select_prefix(f"{name}/", state))
