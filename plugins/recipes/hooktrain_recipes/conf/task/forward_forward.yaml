_target_: hooktrain_recipes.forward_forward.task.ForwardForward
threshold: 8.0
hard_negatives: 0.7  # fraction of negative labels sampled from the head's predictions, while the head trains
classify: goodness   # or head: the classifier reported as `accuracy`
phases: []
