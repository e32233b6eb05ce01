# The working folder.
path: .
