"""What every engine's adapter needs to know of the process and the model that it is in."""
