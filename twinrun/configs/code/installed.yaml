# The release of the trainer that is installed beside twinrun.
path: null
