"""The semantic modules, each of which is tested with and without its patches.

`nox -s matrix` counts the tests in test_module_NAME.py as the results of the module NAME.
"""
