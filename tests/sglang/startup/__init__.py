"""The checks that refuse a launch."""
