# The optimizer is whatever the flags of the model say.
name: recipe
