"""`Supervised`: the task that compares outputs with targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from core.common.errors import UsageError, unknown
from core.compat.keras_internals import get_compile_arguments, list_layer_metrics
from core.data.batch import Batch, Nest, Split
from core.data.splits import Data
from core.storage.layer_paths import is_generated_name, named_layers
from core.tasks import targets
from core.tasks.heads import Head
from core.tasks.masks import recover_masks
from core.tasks.names import Spec, check_names, is_named
from core.tasks.phases import Phase
from core.tasks.probabilities import OutputKind, classify_sample
from core.tasks.series import Derive, Evaluator
from core.tasks.task import Loss, Task
from core.tasks.value_checks import ValueCheck, raise_if_invalid


class Supervised(Task):
    """Supervised learning. Omitted arguments come from the model if it is compiled.

    The default is classification of integer labels from logits, with accuracy. For `Data(regression=True)` it is
    the mean squared error, with `mae`. For several outputs, give dicts by output name. See `Task` for the other
    arguments.

    Args:
        loss: A name, a dict of `name` and arguments, a Keras loss or a function.
        metrics: A list of the same kinds.
        loss_weights: A factor for each output's loss.
        class_weights: A list or dict of weights by class, for the training loss only.
        augment: Layers or a function that transform the inputs in training, inside the compiled step.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: Spec = None,
        loss: Spec = None,
        metrics: Spec = None,
        *,
        loss_weights: Any = None,
        class_weights: Any = None,
        augment: Any = None,
        phases: Sequence[Phase | Mapping[str, Any]] = (),
        postprocess: Sequence[Derive] = (),
        evaluators: Sequence[Evaluator] = (),
    ) -> None:
        optimizer = optimizer or getattr(model, "optimizer", None) or "adam"
        super().__init__(model, optimizer, phases=phases, postprocess=postprocess, evaluators=evaluators)
        _reject_overridden_methods(model)
        compiled = get_compile_arguments(model)
        self.loss = compiled.get("loss") if loss is None else loss
        self.loss_weights = compiled.get("loss_weights") if loss_weights is None else loss_weights
        self.class_weights = class_weights
        self.augment = keras.layers.Pipeline(augment) if isinstance(augment, list | tuple) and augment else augment
        self._metric_specs = [metrics]
        if metrics is None and model.compiled:
            self._metric_specs = [compiled.get("metrics"), compiled.get("weighted_metrics")]
        self._uses_default_metrics = metrics is None and self.loss is None
        check_names("losses", self.loss)
        check_names("metrics", self._metric_specs)
        self._heads: dict[str, Head] = {}
        self._output_names: list[str] = []

    def outputs(self, batch: Batch, training: bool) -> Nest:
        inputs = batch.inputs
        if training and self.augment:
            is_layer = isinstance(self.augment, keras.Layer)
            inputs = self.augment(inputs, training=True) if is_layer else self.augment(inputs)
        with recover_masks(self.model):
            return self.model(inputs, training=training)

    def losses(self, batch: Batch, outputs: Nest, training: bool) -> dict[str, Loss]:
        terms = {
            self._prefix_key(name, "loss"): head.compute_loss(*tensors, training)
            for name, head, tensors in self._list_head_tensors(batch, outputs)
        }
        if self.model.losses and (terms or not self._heads):
            terms["regularization"] = Loss(sum(tf.reduce_sum(tf.cast(x, "float32")) for x in self.model.losses))
        return terms

    def measure(self, batch: Batch, outputs: Nest) -> None:
        for _, head, tensors in self._list_head_tensors(batch, outputs):
            head.update_metrics(*tensors)

    def build(self, data: Data, batch: Batch, outputs: Nest) -> None:
        self._output_names = self._get_output_names(outputs)
        self._heads = {}
        self.metrics = {each.name: each for x in named_layers(self.model).values() for each in list_layer_metrics(x)}
        default_loss = "mse" if data.regression else None
        if self._uses_default_metrics:
            self._metric_specs = ["mae" if data.regression else "accuracy"]
        if tf.is_tensor(outputs) and outputs.shape.rank > 1 and (batch.targets is not None or data.train is None):
            kind = self._classify_output(batch, outputs, name := self._output_names[0])
            head = Head(self._select(self.loss, name, "loss") or default_loss, None, None, kind)
            self.default_postprocess = head.create_postprocess(outputs.shape[-1], data.classes)
        if batch.targets is None:
            if data.train is not None and not self.model.losses:
                raise UsageError("The training data has no targets. Give a tuple: train=(inputs, targets).")
            return
        specs = [spec for split in data.splits for spec in data.get_spec(split).list_tensors()]
        has_variable_length = not all(spec.shape[1:].is_fully_defined() for spec in specs)
        for name, target in self._key_by_output(batch.targets, "targets").items():
            output, class_weights = self._key_by_output(outputs, "outputs")[name], self.class_weights
            if isinstance(class_weights, Mapping) and len(self._output_names) > 1:
                class_weights = self._select(class_weights, name, "class_weights")
            loss = self._select(self.loss, name, "loss")
            if loss is None and self.loss is not None:
                continue
            scale = self._select(self.loss_weights, name, "loss_weights")
            kind = self._classify_output(batch, output, name)
            head = self._heads[name] = Head(loss or default_loss, scale, class_weights, kind)
            head.set_shapes(target, output, has_variable_length=has_variable_length)
            targets.check_shapes(head, target, output)
            targets.check_probabilities(head, self.model)
            if class_weights is not None and data.regression and not head.loss_name.endswith("crossentropy"):
                raise UsageError(f"The data has regression=True, but {targets.CLASS_WEIGHTS_REQUIREMENT}")
            for spec in self._list_metrics(name):
                head.add_metric(spec, target, output, data.classes)
            self.metrics |= {self._prefix_key(name, key): metric for key, metric in head.metrics.items()}
        for name, split in data.splits.items():
            if isinstance(split, Split):
                raise_if_invalid(self.list_target_checks(split.targets, name in data.training), f"the {name} split")
        if not tf.is_symbolic_tensor(batch.list_tensors()[0]):  # the eager plan computes this batch's loss next
            checks = self.list_target_checks(batch.targets, self.split in data.training)
            raise_if_invalid(checks, f"the {self.split} split")

    def list_target_checks(self, labels: Nest, training: bool) -> list[ValueCheck]:
        named = {} if labels is None or not self._heads else self._key_by_output(labels, "targets")
        heads = [(head, named[name]) for name, head in self._heads.items() if name in named]
        return [x for head, values in heads for x in targets.list_label_checks(head, values, training=training)]

    def get_config(self) -> dict[str, Any]:
        losses = {self._prefix_key(name, "loss"): head.loss for name, head in self._heads.items()}
        return super().get_config() | {"loss": None} | losses

    def _classify_output(self, batch: Batch, output: tf.Tensor, name: str) -> OutputKind:
        if not tf.is_tensor(output):
            return "other"
        return classify_sample(output, lambda: self._key_by_output(self.outputs(batch, False), "outputs")[name])

    def _list_head_tensors(self, batch: Batch, outputs: Nest) -> list[tuple[str, Head, tuple[Nest, Nest, Nest]]]:
        if batch.targets is None:
            return []
        outputs, named_targets = self._key_by_output(outputs, "outputs"), self._key_by_output(batch.targets, "targets")
        return [
            (name, head, (named_targets[name], outputs[name], self._select(batch.weights, name, "weights")))
            for name, head in self._heads.items()
        ]

    def _list_metrics(self, name: str) -> list[Spec]:
        specs = []
        for group in self._metric_specs:
            is_nested = isinstance(group, list | tuple) and any(isinstance(x, list | tuple) for x in group)
            selected = self._select(group, name, "metrics") if is_nested or isinstance(group, Mapping) else group
            for spec in selected if isinstance(selected, list | tuple) else [] if selected is None else [selected]:
                is_shared = selected is group and len(self._output_names) > 1 and isinstance(spec, keras.metrics.Metric)
                if isinstance(spec, str) and spec in specs:
                    continue  # listed in both `metrics` and `weighted_metrics`, which are equivalent here
                specs.append(spec.from_config(spec.get_config()) if is_shared else spec)
        return specs

    def _get_output_names(self, outputs: Nest) -> list[str]:
        if isinstance(outputs, Mapping):
            return list(outputs)
        count = len(outputs) if isinstance(outputs, list | tuple) else 1
        names = list(getattr(self.model, "output_names", None) or ())
        # Generated names, such as dense_7, would differ from one process to the next.
        names = names if len(names) == count else [""] * count
        return [f"output{i}" if not name or is_generated_name(name) else name for i, name in enumerate(names)]

    def _key_by_output(self, values: Any, argument: str) -> dict[str, Any]:
        names = self._output_names
        if isinstance(values, Mapping):
            aliases = dict(zip(getattr(self.model, "output_names", None) or (), names, strict=False))
            values = {key if key in names else aliases.get(key, key): value for key, value in values.items()}
            for key in values:
                if key not in names:
                    raise unknown(f'"{key}" in {argument} is not an output of the model.', key, names, "Outputs")
            return dict(values)
        sequence = values if isinstance(values, list | tuple) else [values]
        if len(sequence) != len(names):
            raise UsageError(f"The model has {len(names)} outputs, but there are {len(sequence)} {argument}.")
        return dict(zip(names, sequence, strict=True))

    def _select(self, values: Any, name: str, argument: str) -> Any:
        """Return the value for one output, from `values` that apply to all outputs or are given per output."""
        if isinstance(values, Mapping | list | tuple) and not is_named(values):
            return self._key_by_output(values, argument).get(name)
        return values

    def _prefix_key(self, head: str, key: str) -> str:
        return key if len(self._output_names) == 1 else f"{head}_{key}"


def _reject_overridden_methods(model: keras.Model) -> None:
    for method in ("train_step", "test_step", "compute_loss", "compute_metrics"):
        if getattr(type(model), method) is not getattr(keras.Model, method):
            raise UsageError(
                f"{type(model).__name__} overrides {method}, which Supervised would not call.\n"
                "Move that code into a core.Task, as docs/tasks.md shows."
            )
