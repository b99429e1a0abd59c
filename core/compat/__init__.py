"""Every use of a private TensorFlow, Keras or Hydra API. `tests/compat` has a contract test for each."""
