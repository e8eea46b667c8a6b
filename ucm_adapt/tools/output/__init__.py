"""What the commands show to a person: progress bars, plots, and readable sizes and ages."""
