_target_: hooktrain_recipes.models.resnet
filters: [24, 48]
dropout: 0.2
