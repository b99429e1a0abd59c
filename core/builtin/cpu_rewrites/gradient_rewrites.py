"""Cheaper forms of some of TensorFlow's gradients. Each rule returns an op's replacement output, or None."""

import sys

import tensorflow as tf

_POOLING_ATTRIBUTES = ("ksize", "strides", "padding", "explicit_paddings", "data_format")


def _rewrite_pooled_relu(op: tf.Operation) -> tf.Tensor | None:
    """Only each window's maximum gets a gradient, so apply the ReLU's gradient to the smaller, pooled tensor."""
    gradient, activations = op.inputs
    unpooling = gradient.op
    if unpooling.type != "MaxPoolGrad" or unpooling.inputs[0] is not activations:
        return None
    _, pooled, pooled_gradient = unpooling.inputs
    masked = tf.raw_ops.ReluGrad(gradients=pooled_gradient, features=pooled)
    pooling = {name: unpooling.get_attr(name) for name in _POOLING_ATTRIBUTES}
    return tf.raw_ops.MaxPoolGrad(orig_input=activations, orig_output=pooled, grad=masked, **pooling)


def _rewrite_shared_matrix(op: tf.Operation) -> tf.Tensor | None:
    """Replace the sum of a shared matrix's per-sequence gradients, as in attention, by one matrix product."""
    total, shape = op.inputs[0].op, op.outputs[0].shape
    if total.type != "Sum" or total.inputs[1].op.type != "BroadcastGradientArgs":
        return None
    product = total.inputs[0].op
    if product.type != "BatchMatMulV2" or not product.get_attr("adj_x") or product.get_attr("adj_y"):
        return None
    a, b = product.inputs
    if not shape.is_fully_defined() or shape != product.outputs[0].shape[-2:] or a.shape[:-1] != b.shape[:-1]:
        return None
    return tf.matmul(tf.reshape(a, [-1, shape[0]]), tf.reshape(b, [-1, shape[1]]), adjoint_a=True)


def _rewrite_slices(op: tf.Operation) -> tf.Tensor | None:
    """Replace the sum of the zero-padded gradients of a tensor's slices, as in a GRU, by one concatenation."""
    shape = op.outputs[0].shape
    if shape.rank is None or any(term.op.type != "StridedSliceGrad" for term in op.inputs):
        return None
    full_ranges = [range(sys.maxsize if size is None else size) for size in shape]
    regions = [_get_region(term.op, full_ranges) for term in op.inputs]
    axes = {axis for region in regions for axis, part in enumerate(region) if part != full_ranges[axis]}
    if not all(regions) or len(axes) != 1 or shape[axis := axes.pop()] is None:
        return None
    order = sorted(range(len(regions)), key=lambda i: regions[i][axis].start)
    if [index for i in order for index in regions[i][axis]] != list(full_ranges[axis]):
        return None
    return tf.concat([op.inputs[i].op.inputs[4] for i in order], axis)


def _get_region(op: tf.Operation, full_ranges: list[range]) -> list[range]:
    """Return the indices of a slice along each axis, or nothing if they are dynamic or the slice changes the rank."""
    begin, end, strides = bounds = [tf.get_static_value(bound) for bound in op.inputs[1:4]]
    if any(bound is None for bound in bounds) or op.get_attr("new_axis_mask") or op.get_attr("shrink_axis_mask"):
        return []
    slices: list[slice] = []
    for i, stride in enumerate(strides):
        is_ellipsis, from_start, to_end = (op.get_attr(f"{x}_mask") >> i & 1 for x in ("ellipsis", "begin", "end"))
        part = slice(None if from_start else begin[i], None if to_end else end[i], stride)
        slices += [slice(None)] * (len(full_ranges) - len(strides) + 1) if is_ellipsis else [part]
    return [indices[part] for indices, part in zip(full_ranges, slices, strict=False)] + full_ranges[len(slices) :]


GRADIENT_RULES = {"ReluGrad": _rewrite_pooled_relu, "Reshape": _rewrite_shared_matrix, "AddN": _rewrite_slices}
