from tests.sharded.conftest import deepspeed

__all__ = ["deepspeed"]
