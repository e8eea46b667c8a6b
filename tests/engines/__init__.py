"""The tests that every supported vLLM release has to pass. `nox -s engines` runs the core set.

They run in the environments that tests/cpu_engines builds. The folders sort them by subject, and a
test in any folder uses the cheapest of three levels at which its code is real:

    support/harness.py   vLLM's scheduler and our connector, with an oracle in the model's place
    support/llm.py       a real `LLM` with a tiny model, in the test's process
    support/client.py    a real server, over HTTP
"""
