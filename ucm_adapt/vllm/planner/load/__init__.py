"""Takes each request from its lookup (`lookups.py`) to the end of its load (`loads.py`)."""
