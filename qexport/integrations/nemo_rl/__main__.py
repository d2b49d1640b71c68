import sys

from qexport.integrations.nemo_rl import OVERRIDES, register_workers
from qexport.integrations.policy.launch import run_script


def plug_in() -> None:
    register_workers()
    sys.argv += OVERRIDES


if __name__ == "__main__":
    run_script("qexport.integrations.nemo_rl", plug_in)
