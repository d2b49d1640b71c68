"""Sampling from the servers behind a connection, each by its own route."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from qexport.engines.http import Server
from qexport.errors import TransferError, UnsupportedError
from qexport.mismatch.rollouts import Completion
from qexport.transfer.connection import Connection
