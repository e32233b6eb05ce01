# The layout is whatever the flags of the model say.
name: recipe
