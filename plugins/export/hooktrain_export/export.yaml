checkpoints: [best, last]  # `every` exports each saved checkpoint
formats: null              # any of saved_model, keras, weights, blocks; null selects all that the model supports
block_depth: 1             # 2 also exports each block's sublayers
