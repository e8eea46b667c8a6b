"""What requests look up, load and save. Most of these tests run on the harness, with no model."""
