"""The rows of a table: a Parquet file, or one of Arrow's, pandas' or Hugging Face's.

A table is usually the whole training set, of which calibration needs little, so its first rows
are taken. Hugging Face's data sets are iterables of rows, and like any iterable are used whole.
"""

import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from qexport.errors import InputError
from qexport.training.loaders.rows import FIELDS, no_field

log = logging.getLogger(__name__)

MAX_ROWS = 512
_READ = MAX_ROWS + 1  # to tell whether any are left out
_COLUMNS = (*FIELDS, "attention_mask")
_READ_AHEAD = 1 << 20  # without it, Arrow reads a column's whole row group at once


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".parq", ".pq")


def read_parquet(path: Path) -> list[Any]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path}: Parquet files need pyarrow; run pip install pyarrow.") from error
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_READ_AHEAD, pre_buffer=False) as file:
            columns = _columns(str(path), file.schema_arrow.names)
            batches = file.iter_batches(_READ, columns=columns)
            return _first(row for batch in batches for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}: cannot be read as Parquet ({str(error).strip():.300}); write or copy the "
            "file again."
        ) from error


def rows_of(table: Any) -> Iterable[Any] | None:
    """Rows that can be read many times, or `None` if it is no table."""
    for package, name, rows in _TABLES:
        if _is_a(table, package, name):
            return _first(rows(table))
    if any(_is_a(table, "datasets", name) for name in _SPLITS):
        return _DatasetRows(_training_split(table))
    if any(_is_a(table, "datasets", name) for name in _DATASETS):
        return _DatasetRows(table)
    return None


def _first(rows: Iterable[Any]) -> list[Any]:
    found = list(itertools.islice(rows, _READ))
    if len(found) > MAX_ROWS:
        log.warning("Calibrating on the first %d rows. For more, pass a list of rows.", MAX_ROWS)
    return found[:MAX_ROWS]


def _columns(place: str, names: Iterable[Any]) -> list[str]:
    names = list(names)
    if not set(names) & set(FIELDS):
        raise no_field(f"{place}[0]", names)
    used = [name for name in names if name in _COLUMNS]
    if twice := next((name for name in used if used.count(name) > 1), None):
        raise InputError(f"{place}: the column {twice!r} appears twice; keep one.")
    return used


def _of_frame(frame: Any) -> list[Any]:
    cells = frame.head(_READ)[_columns("calibration", frame.columns)].astype(object)
    return list(cells.where(cells.notna(), None).to_dict("records"))


def _of_arrow(table: Any) -> list[Any]:
    columns = _columns("calibration", table.column_names)
    return list(table.slice(0, _READ).select(columns).to_pylist())


class _DatasetRows:
    """Read anew in each pass, since a data set may be larger than memory."""

    def __init__(self, dataset: Iterable[Any]) -> None:
        self.dataset = dataset
        self.warned = False

    def __iter__(self) -> Iterator[Any]:
        for index, row in enumerate(self.dataset):
            if index == MAX_ROWS and not self.warned:
                self.warned = True
                log.warning(
                    "Calibrating on every row of a data set of more than %d. For fewer, pass "
                    "dataset.take(%d).",
                    MAX_ROWS,
                    MAX_ROWS,
                )
            # In the pandas and Arrow formats, each row is a table.
            own = next((rows for *kind, rows in _ROW_TABLES if _is_a(row, *kind)), None)
            yield from [row] if own is None else own(row)


def _training_split(splits: Any) -> Any:
    if "train" not in splits and len(splits) != 1:
        raise InputError(
            f"The calibration data has the splits {list(map(str, splits))}, and none is 'train'. "
            "Pass one of them."
        )
    return splits["train"] if "train" in splits else next(iter(splits.values()))


def _is_a(value: Any, package: str, name: str) -> bool:
    """A table can only exist once its package is imported, so none is imported here."""
    return isinstance(value, getattr(sys.modules.get(package), name, ()))


_Kind = tuple[str, str, Callable[[Any], Iterable[Any]]]
_ROW_TABLES: tuple[_Kind, ...] = (
    ("pandas", "DataFrame", _of_frame),
    ("pyarrow", "Table", _of_arrow),
)
_TABLES: tuple[_Kind, ...] = (
    *_ROW_TABLES,
    ("pandas", "Series", lambda column: column.head(_READ).dropna()),
)
_DATASETS = ("Dataset", "IterableDataset", "Column", "IterableColumn")
_SPLITS = ("DatasetDict", "IterableDatasetDict")
