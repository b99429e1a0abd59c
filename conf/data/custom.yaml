# A function that returns a core.Data. Add its arguments with +data.KEY=VALUE.
_target_: ???
