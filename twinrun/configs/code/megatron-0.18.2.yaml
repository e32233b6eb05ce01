release: 0.18.2
