name: tp1
