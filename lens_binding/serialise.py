"""Store dataclass values as tagged JSON beside their tensors, with no pickles.

A stored tag can only name a class that was marked `@storable`, so opening a file runs no code of
the file's choosing.
"""

import dataclasses
import importlib
import math
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from lens_binding import registry
from lens_binding.errors import LensError

Class = TypeVar("Class", bound=type)
_classes: dict[str, type] = {}


def storable(cls: Class) -> Class:
    """Let a dataclass be saved in a result. Its package should export it under its own name."""
    _classes[_tag(cls)] = cls
    return cls


def encode(value: Any, tensors: dict[str, np.ndarray]) -> Any:
    """Turn `value` into JSON, moving its arrays into `tensors`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": repr(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [encode(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"type": "tuple", "items": encode(list(value), tensors)}
    if isinstance(value, Mapping):
        return {"type": "dict", "items": encode([list(item) for item in value.items()], tensors)}
    if isinstance(value, np.ndarray):
        return _encode_array(value, tensors)
    if _tag(type(value)) in _classes:
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name: encode(getattr(value, name), tensors) for name in names}
        return {"type": _tag(type(value)), "fields": fields}

    import torch  # late, so that results without tensors open without it

    if isinstance(value, torch.Tensor):
        readable = value.float() if value.dtype == torch.bfloat16 else value
        array = encode(readable.numpy(force=True), tensors)
        return {"type": "tensor", "array": array, "dtype": str(value.dtype).removeprefix("torch.")}
    raise LensError(f"Cannot store a {type(value).__name__}. Make it an @lb.storable dataclass.")


def decode(node: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `encode`."""
    if isinstance(node, list):
        return [decode(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    match node["type"]:
        case "float":
            return float(node["value"])
        case "tuple":
            return tuple(decode(node["items"], tensors))
        case "dict":
            return dict(decode(node["items"], tensors))
        case "array":
            return tensors[node["key"]]
        case "labels":
            labels = np.array(decode(node["items"], tensors), dtype=node["dtype"])
            return labels.reshape(node["shape"])
        case "tensor":
            import torch

            return torch.tensor(decode(node["array"], tensors), dtype=getattr(torch, node["dtype"]))
        case tag:
            fields = {name: decode(item, tensors) for name, item in node["fields"].items()}
            return _rebuilt(_class_for(tag), fields)


def _rebuilt(cls: type, fields: dict[str, Any]) -> Any:
    """Fields that the constructor does not take, such as a probe's fitted ones, are set after."""
    late = {field.name for field in dataclasses.fields(cls) if not field.init} & set(fields)
    value = cls(**{name: item for name, item in fields.items() if name not in late})
    for name in late:
        object.__setattr__(value, name, fields[name])
    return value


def _encode_array(array: np.ndarray, tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    if array.dtype.kind not in "biuf":  # safetensors holds only numbers
        items = encode(array.ravel().tolist(), tensors)
        return {"type": "labels", "items": items, "shape": array.shape, "dtype": array.dtype.str}
    key = str(len(tensors))
    tensors[key] = np.asarray(array, order="C")
    return {"type": "array", "key": key}


def _tag(cls: type) -> str:
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def _class_for(tag: str) -> type:
    package, _, name = tag.partition(".")
    if tag not in _classes and package in {"lens_binding", *registry.plugin_packages()}:
        getattr(importlib.import_module(package), name, None)  # importing it marks it
    if tag not in _classes:
        raise LensError(f"This object is a {tag}. Install or import {package} to rebuild it.")
    return _classes[tag]
