"""What any command needs of the machine: safe writes, output folders, limits, signals, progress."""
