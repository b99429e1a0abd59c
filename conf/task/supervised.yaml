# With no loss or metrics: those of a compiled model, else cross-entropy of integer labels from logits,
# and accuracy.
_target_: core.Supervised
loss: null
metrics: null
loss_weights: null
class_weights: null
augment: null
phases: []
postprocess: []
evaluators: []
