"""The code that runs in a contestant's own interpreter, where only NumPy and that contestant are installed.

Each `with_*` module has a dict `WORKLOADS`, from a workload's name to a function that returns its figure.
"""

FRAMES_VARIABLE = "BENCHMARK_FRAMES"
