"""Requests with images, audio and video."""
