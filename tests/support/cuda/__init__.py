import torch  # noqa: F401  (first: in a child process, importing it installs the simulator)
