# A core.Task subclass, or a function that returns a task. It gets `model`, `optimizer` and `data`,
# as far as it names them. Add other arguments with +task.KEY=VALUE.
_target_: ???
