"""Draws a combination of model, loss, optimizer, data source and trainer settings from one seed.

A new option changes what every seed draws. Select `DEFAULT_SEEDS` again afterwards: they should cover many
options, and none should couple a batch and have microbatches, which may end at a `UsageError`.
"""

import random
from dataclasses import asdict, dataclass

DEFAULT_SEEDS = (13, 51, 175)
EPOCH_COUNT = 2
STEP_COUNT = 3 * EPOCH_COUNT  # an epoch has two full batches and a partial one

LOSSES_BY_TARGETS = {
    "sparse": ["default", "name", "object", "function"],
    "one_hot": ["name", "object"],
    "binary": ["name", "object"],
    "continuous": ["name", "object", "function", "info_nce", "sum"],
}
SOURCES = [
    "arrays",
    "shuffled_arrays",
    "unbatched_dataset",
    "batched_dataset",
    "shuffled_dataset",
    "cached_dataset",
    "generator",
    "py_dataset",
    "reordering_py_dataset",
]


@dataclass(frozen=True, kw_only=True)
class Combination:
    seed: int
    encoder: str
    has_token_targets: bool
    has_mask: bool
    normalization: str | None
    penalty: str | None
    frozen_layer: str | None
    has_dropout: bool
    head: str
    targets: str
    loss: str
    metrics: tuple[str, ...]
    sample_weights: str | None
    has_class_weights: bool
    optimizer: str
    clipping: str | None
    has_ema: bool
    precision: str
    uses_global_policy: bool
    plan: str
    microbatches: int
    source: str
    batch_size: int
    train_count: int
    val_count: int
    interrupt_step: int
    observed_launch: str
    log_every: int
    eval_every: int

    @property
    def couples_batch(self):
        """Whether the loss depends on how the examples are grouped into batches."""
        return self.loss in ("info_nce", "sum") or self.penalty == "add_loss_sum"

    @property
    def outputs_logits(self):
        return self.head.endswith("linear")

    @property
    def initial_loss_scale(self):
        """A low loss scale if the default could overflow float16, and skip a step, on one side only. Otherwise None.

        Microbatches and XLA have other intermediate values than the reference. So has a cross-entropy of
        probabilities, which Keras computes from their logits.
        """
        has_same_intermediates = self.microbatches == 1 and self.plan == "graph" and self.outputs_logits
        return 256 if self.precision == "mixed_float16" and not has_same_intermediates else None

    def __str__(self):
        fields = {name: value for name, value in asdict(self).items() if value is not None and value is not False}
        return " ".join(name if value is True else f"{name}={value}" for name, value in fields.items())


def draw_combination(seed):
    """Return the combination for `seed`. An option that is listed several times is more probable."""
    rng = random.Random(seed)

    def draw_flag(probability):
        return rng.random() < probability

    encoder = rng.choice(["dense"] * 4 + ["convolution"] * 2 + ["embedding"] * 3 + ["lstm", "gru", "bidirectional"])
    is_sequence = encoder not in ("dense", "convolution")
    targets = rng.choice(["sparse", "sparse", "one_hot", "binary", "continuous", "continuous"])
    loss = rng.choice(LOSSES_BY_TARGETS[targets])
    has_token_targets = is_sequence and loss not in ("info_nce", "sum") and draw_flag(0.7)
    has_mask = is_sequence and draw_flag(0.7)
    masks_loss = has_mask and has_token_targets

    heads = ["linear"] if targets == "continuous" or loss == "function" else ["linear", "probabilities"]
    if targets != "continuous" and loss == "name":  # Keras' named cross-entropies take probabilities
        heads = ["probabilities"]
    if has_token_targets:
        heads += [f"time_distributed_{head}" for head in heads]
    if "probabilities" in heads and not masks_loss:  # Reshape discards a mask
        heads.append("reshaped_probabilities")

    # A loss or metric that returns one number for the batch has no value per example to weight.
    sample_weights = None if loss == "sum" else rng.choice([None, "example", *["token"] * has_token_targets])
    metrics = {"sparse": ["accuracy"], "continuous": ["mae"]}.get(targets, ["accuracy", "mae"])
    if not sample_weights and not masks_loss and draw_flag(0.5):
        metrics.append("batch_mean")

    # Batch normalization takes its statistics from each microbatch, and consumes a mask that an RNN may discard.
    microbatches = rng.choice([1, 1, 1, 2, 3])
    normalization = rng.choice([None, "layer", *["batch"] * 2 * (microbatches == 1 and not masks_loss)])

    precision = rng.choice(["float32"] * 3 + ["mixed_float16", "mixed_bfloat16"])
    plan = rng.choice(["graph"] * 5 + ["auto"])

    batch_size = rng.choice([5, 6, 8])
    return Combination(
        seed=seed,
        encoder=encoder,
        has_token_targets=has_token_targets,
        has_mask=has_mask,
        normalization=normalization,
        penalty=rng.choice([None] * 4 + ["kernel", "kernel", "activity", "add_loss_mean", "add_loss_sum"]),
        frozen_layer=rng.choice([None] * 4 + ["hidden", *["normalization"] * bool(normalization)]),
        has_dropout=draw_flag(0.12),
        head=rng.choice(heads),
        targets=targets,
        loss=loss,
        metrics=tuple(metrics),
        sample_weights=sample_weights,
        has_class_weights=targets != "continuous" and draw_flag(0.35),
        optimizer=rng.choice(["sgd", "sgd", "adam", "nadam", "rmsprop", "adamw"]),
        clipping=rng.choice([None] * 4 + ["clipnorm", "global_clipnorm", "clipvalue"]),
        has_ema=draw_flag(0.2),
        precision=precision,
        uses_global_policy=precision != "float32" and draw_flag(0.5),
        plan=plan,
        microbatches=microbatches,
        source=rng.choice(SOURCES),
        batch_size=batch_size,
        train_count=2 * batch_size + rng.randrange(1, batch_size),
        val_count=2 * batch_size + rng.randrange(1, batch_size),
        interrupt_step=rng.randrange(1, STEP_COUNT),
        observed_launch=rng.choice(["interrupted", "resumed"]),
        log_every=rng.choice([1, 2, 4]),
        eval_every=rng.choice([1, 2, 3]),
    )
