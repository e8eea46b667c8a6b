"""Measures the store on a user's mount, beside raw reads and writes. It needs no engine."""
