"""The private TensorFlow behaviour that `core.compat.tensorflow_internals` relies on."""

import gc
import weakref

import numpy as np
import tensorflow as tf

from core.compat import tensorflow_internals as internals


def trace(function, *specs):
    return tf.function(function, autograph=False).get_concrete_function(*specs)


def test_nested_rewrites_both_apply_and_end_with_their_blocks():
    def compute(x):
        return tf.exp(x) + tf.square(x)

    with internals.rewrite_ops({"Exp": lambda op: 10 * op.inputs[0]}):
        with internals.rewrite_ops({"Square": lambda op: 100 * op.inputs[0]}):
            assert trace(compute, tf.TensorSpec([]))(2.0) == 220
        assert trace(compute, tf.TensorSpec([]))(2.0) == 24
        assert compute(0.0) == 1  # eager ops are not rewritten
    assert trace(compute, tf.TensorSpec([]))(0.0) == 1


def test_unchecked_call_passes_arguments_and_captures():
    offset = tf.Variable(100.0)
    traced = trace(lambda pair, x: pair[0] - pair[1] * x + offset, [tf.TensorSpec([])] * 2, tf.TensorSpec([]))
    assert internals.skip_argument_checks(traced)([tf.constant(7.0), tf.constant(2.0)], tf.constant(3.0)) == 101


def test_variables_are_listed_in_order_of_first_use_with_their_ops():
    variables = [tf.Variable(0.0) for _ in range(6)]
    order = [4, 1, 5, 0, 3]
    traced = trace(lambda: ([variables[index].read_value() for index in order], variables[2].assign(1.0)))
    uses = internals.list_variable_uses(traced)
    assert [id(variable) for variable, _ in uses] == [id(variables[index]) for index in [*order, 2]]
    assert uses[0][1] == {"ReadVariableOp"}
    assert "AssignVariableOp" in uses[-1][1]


def test_referenced_buffer_is_not_copied_and_survives_updates():
    variable = tf.Variable(np.arange(1024, dtype="float32"))
    variable.sparse_read([1])  # switches the variable to copy-on-read
    first, second = (internals.reference_buffer(variable) for _ in range(2))
    assert np.shares_memory(np.asarray(memoryview(first)), np.asarray(memoryview(second)))
    variable.assign_add(tf.ones(1024))
    assert (first[5], variable[5]) == (5, 6)


def test_leaked_variable_is_never_destroyed():
    variable = tf.Variable(1.0)
    reference = weakref.ref(variable)
    internals.leak_variable(variable)
    del variable
    gc.collect()
    assert reference() is not None


def test_iterator_checkpoint_has_one_reshuffle_key_per_shuffle(tmp_path):
    iterator = iter(tf.data.Dataset.range(100).shuffle(5).shuffle(5))
    next(iterator)
    tf.train.Checkpoint(iterator=iterator).write(str(tmp_path / "state"))
    assert sum(path.read_bytes().count(internals.RESHUFFLE_STATE_KEY) for path in tmp_path.iterdir()) == 2


def test_op_seed_is_distinguished_from_graph_counter():
    reader = internals.OpSeedReader()
    with tf.Graph().as_default() as graph:
        graph.seed = 0
        seeds = [None, 0, None, 1, 7, None]
        assert [reader.read_seed(tf.random.uniform([1], seed=seed).op) for seed in seeds] == seeds


def test_enclosing_graphs_continue_through_cond_but_not_through_loop():
    depths = []

    def record_depth(value=0):
        depths.append(len(internals.list_enclosing_graphs(tf.compat.v1.get_default_graph())))
        return value

    @tf.function(autograph=False)
    def run_control_flow(condition):
        tf.cond(condition, record_depth, lambda: 0)
        tf.while_loop(lambda _: condition, lambda value: [record_depth(value)], [0])

    run_control_flow.get_concrete_function(tf.TensorSpec([], tf.bool))
    assert depths == [2, 1]


def test_function_results_are_found_in_nested_graphs():
    def compute_outputs(x):
        called = tf.function(lambda: (tf.sin(x), tf.cos(x)), autograph=False)()[1]
        return called, tf.cond(x > 0, lambda: tf.exp(x), lambda: tf.tanh(x)), tf.abs(x)

    outputs = tf.function(compute_outputs, autograph=False).get_concrete_function(tf.TensorSpec([])).outputs

    def skip_identities(tensor):
        return skip_identities(tensor.op.inputs[0]) if tensor.op.type == "Identity" else tensor

    results = [internals.list_function_results(skip_identities(output)) for output in outputs]
    assert [[skip_identities(x).op.type for x in each] for each in results] == [["Cos"], ["Exp", "Tanh"], []]
