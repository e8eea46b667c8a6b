def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run tests/gpu on a real GPU, with torch")
