"""Reads a checkpoint without its tensors, and so without torch. Nothing that it names is called."""

import collections
import io
import pickle
import zipfile
from typing import Any

#: Beside torch's own, what `weights_only` allows.
_PLAIN = ("Counter", "bytearray", "complex", "encode", "set")


class _Skipped:
    """Stands for whatever a tensor is rebuilt from."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass


class _Reader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module.partition(".")[0] == "torch" or name in _PLAIN:
            return _Skipped
        raise pickle.UnpicklingError(f"{module}.{name}")

    def persistent_load(self, _: Any) -> None:
        return None


def without_tensors(archive: zipfile.ZipFile) -> Any:
    """What `torch.save` was given."""
    names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    try:
        return _Reader(io.BytesIO(archive.read(names[0]))).load()
    except (IndexError, TypeError, AttributeError, KeyError) as error:
        raise ValueError("torch did not write it") from error
