_target_: hooktrain_recipes.models.pronouncer
embedding: 48
units: 96
