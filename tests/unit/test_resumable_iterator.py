"""Saving and restoring the position of a `tf.data` iterator."""

import tensorflow as tf

from core.data.pipeline_graph import inspect_pipeline
from core.data.resumable_iterator import ResumableIterator


def test_iterator_restores_at_any_position_and_mostly_without_replay():
    def build_pipeline():
        return tf.data.Dataset.range(20).shuffle(10, seed=1).padded_batch(3).padded_batch(2).repeat()

    expected_chunks, replay_count = [chunk.numpy().tolist() for chunk in build_pipeline().take(20)], 0
    for position in range(1, 10):
        original, restored = (
            ResumableIterator(dataset, inspect_pipeline(dataset)) for dataset in (build_pipeline(), build_pipeline())
        )
        for _ in range(position):
            original.get_next()
        replay_count += restored.set_state(original.get_state()) is not None
        assert [restored.get_next().numpy().tolist() for _ in expected_chunks[position:]] == expected_chunks[position:]
    assert replay_count < 7  # replay is needed only near the end of an epoch, where the shuffle's input is exhausted
