"""The models. Each is a plain single-device `nn.Module` in its own file, which `trainer.families` lists by type.

- `layers`, `attention`: parts that several models share.
- `inputs`, `base`: what a model's constructor gets, and the base class of all models.
- `ranking`, `multitask`, `retrieval`, `sequential`: the models themselves.
- `custom_model`: a user's class as a model.
- `building`: makes the model that a `model:` section describes.
- `output_biases`: finds the biases that training starts at the base rates.

The attribute names of layers are the keys of stored weights, so they must not change. The order in which a model makes
its layers decides their initial weights for a given seed.
"""
