"""The options of the chaos run."""


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=0, help="of the requests and the faults")
    parser.addoption("--requests", type=int, default=500, help="for each server")
