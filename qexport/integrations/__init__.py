"""Ways into RL frameworks. None of them is imported unless you use it."""
