_target_: hooktrain_recipes.models.blocks
hidden: [128, 64]
dropout: 0.2
