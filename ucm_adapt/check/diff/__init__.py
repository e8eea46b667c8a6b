"""`ucm-adapt diff`, which compares two releases in the parts that our code uses.

`changes` checks both releases and compares each symbol in their contracts, and `descriptions` puts
a difference into words. `engine_settings` finds the engine's new settings.
"""
