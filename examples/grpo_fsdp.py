"""GRPO with FSDP2: torchrun --nproc-per-node 2 examples/grpo_fsdp.py

It is the loop of grpo.py. Every rank makes every qexport call, and encodes its own shards.
"""

from grpo import main
from rl import cli

if __name__ == "__main__":
    cli.run(main, cli.with_trainer_options(cli.parser(__doc__)), distributed=True)
