_target_: core.data.sources.digits
val_fraction: 0.15
test_fraction: 0.2
