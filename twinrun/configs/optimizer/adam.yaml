name: adam
flags:
  optimizer: adam
