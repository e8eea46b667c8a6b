"""Carries out a step's loads and saves on one worker. It imports no engine."""
