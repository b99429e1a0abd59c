# The primary config. `seed` and the `trainer.*` keys come from core/common/settings.py.
defaults:
  - settings
  - _self_
  - data: digits
  - model: mlp
  - task: classification
  - optimizer: adam
  - schedule: constant
  - cluster: single
  - override hydra/sweeper: grid
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run_dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
plugins: {}

hydra:
  # Hydra writes nothing into a run's directory, which may yet be refused.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: ${run_dir}
    subdir: ${hydra.job.num}
  job:
    name: train
  help:
    template: |
      hooktrain trains TensorFlow and Keras models.

        python -m core.train '+plugins=[tb,ckpt]'
        python -m core.train data=fashion_mnist model=cnn trainer.duration=5ep
        python -m core.train -m optimizer.learning_rate=1e-3,3e-3

      The same command with the same run_dir continues a run.

      == Groups: choose with group=option, add with +plugins=[a,b] or +experiment=name ==

      $APP_CONFIG_GROUPS
      == Keys: set with key=value ==

      $CONFIG
      Hydra's own flags: --hydra-help
