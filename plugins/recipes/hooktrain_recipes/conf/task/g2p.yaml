_target_: hooktrain_recipes.g2p.task.Pronunciation
