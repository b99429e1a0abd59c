_target_: hooktrain_recipes.models.forward_forward
hidden: [500, 500]
