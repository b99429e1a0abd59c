# A function that returns a Keras model. Add its arguments with +model.KEY=VALUE.
# If it has a parameter `data`, that gets the core.Data.
_target_: ???
