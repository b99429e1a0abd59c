"""Checks that targets, outputs and loss are compatible. Keras silently trains on most of these mistakes."""

from typing import Any

import keras
import tensorflow as tf

from core.common.errors import UsageError
from core.tasks.heads import Head
from core.tasks.value_checks import ValueCheck, is_integer, sum_last_axis, to_comparable

CLASS_WEIGHTS_REQUIREMENT = (
    "class_weights need one class per example, as an integer or one-hot. "
    "For multi-label or continuous targets, give sample weights or weight the classes in the loss."
)


def check_shapes(head: Head, target: tf.Tensor, output: tf.Tensor) -> None:
    target_shape, output_shape = list(target.shape[1:]), list(output.shape[1:])
    shapes = f"targets have shape {tuple(target_shape)} and outputs {tuple(output_shape)}, for each example"
    if target.dtype == "string":
        raise UsageError("The targets are text. Number the classes from 0, and name them in Data(classes=...).")
    if head.is_sparse:
        if output_shape[-1:] in ([], [1]):
            raise UsageError(
                "The loss is for integer classes, but the model has one output.\n"
                "For continuous targets use task=regression (loss='mse'), and for two classes, binary_crossentropy. "
                "The built-in models infer classes only from labels of an integer dtype."
            )
        if _is_compatible(target_shape, output_shape) and target_shape[-1] is not None:
            raise UsageError(
                f"The labels look one-hot ({shapes}), but the loss takes integer labels.\n"
                "Use their argmax, or the loss {name: categorical_crossentropy, from_logits: true}."
            )
        is_valid = _is_compatible(target_shape, output_shape[:-1], [*output_shape[:-1], 1])
    elif head.is_built_in and head.loss_name not in ("ctc", "circle"):
        is_valid = _is_compatible(target_shape, output_shape, [*output_shape, 1])
        is_valid = is_valid or _is_compatible([*target_shape, 1], output_shape)
    else:
        return
    if not is_valid:
        raise UsageError(f"The loss {head.loss_name} cannot compare targets and outputs: {shapes}.")


def list_label_checks(head: Head, labels: Any, *, training: bool) -> list[ValueCheck]:
    """Return the conditions on `labels`, an array or a tensor."""
    labels, checks = to_comparable(labels), []
    if head.is_sparse and head.width:
        is_valid = (labels >= 0) & (labels < head.width) & is_integer(labels)
        if head.ignored_class is not None:
            is_valid |= labels == head.ignored_class
        requirement = f"Labels are integers from 0 to {head.width - 1}, as the model has {head.width} outputs."
        return [ValueCheck(labels, is_valid, "label", requirement)]
    if head.is_binary:
        checks.append(ValueCheck(labels, (labels >= 0) & (labels <= 1), "label", "Labels are from 0 to 1."))
    if training and head.class_weights is not None:
        checks += _list_single_class_checks(head, labels)
    return checks


def _list_single_class_checks(head: Head, labels: Any) -> list[ValueCheck]:
    if not head.has_one_hot_targets:
        is_valid = is_integer(labels)
        if head.width == 1:
            is_valid &= (labels >= (-1 if "hinge" in head.loss_name else 0)) & (labels <= 1)
        return [ValueCheck(labels, is_valid, "target", CLASS_WEIGHTS_REQUIREMENT)]
    totals = sum_last_axis(labels)
    is_valid = (totals > 0.99) & (totals < 1.01)
    if head.loss_name.startswith("categorical"):  # a row of zeros is padding
        is_valid |= totals == 0
    return [
        ValueCheck(labels, labels >= 0, "target", CLASS_WEIGHTS_REQUIREMENT),
        ValueCheck(totals, is_valid, "target sum", CLASS_WEIGHTS_REQUIREMENT),
    ]


def check_probabilities(head: Head, model: keras.Model) -> None:
    if head.from_logits and head.output_kind == "probabilities":
        raise UsageError(
            f"The loss {head.loss_name} takes logits, but the model ends in a softmax or a sigmoid.\n"
            "Remove either that activation or from_logits."
        )
    if head.has_default_loss and head.output_kind == "ambiguous":
        raise UsageError(
            "The model's output is computed from a softmax or a sigmoid, and may be either probabilities or logits.\n"
            f"Give the loss {{name: {head.loss_name}, from_logits: false}} for probabilities, or true for logits."
        )
    last = model.layers[-1] if len(getattr(model, "outputs", None) or ()) == 1 else None
    is_linear = isinstance(last, keras.layers.Dense) and last.activation is keras.activations.linear
    is_linear = is_linear or (head.output_kind == "linear" and head.is_built_in)
    if is_linear and head.loss_name.endswith("crossentropy") and not head.from_logits:
        raise UsageError(
            f"The loss {head.loss_name} takes probabilities, but the model's last layer has no activation.\n"
            f"Use the loss {{name: {head.loss_name}, from_logits: true}}."
        )


def _is_compatible(shape: list[int | None], *candidates: list[int | None]) -> bool:
    return any(map(tf.TensorShape(shape).is_compatible_with, candidates))
