_target_: hooktrain_recipes.models.unet
filters: [16, 24, 32, 48]
kernel_size: 5
