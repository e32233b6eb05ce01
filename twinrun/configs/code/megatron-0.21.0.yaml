release: 0.21.0
