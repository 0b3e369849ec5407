"""The bytes of tensors, arrays, buffers and generators of random numbers, a chunk at a time."""

import array
import json
import random
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from safelaunch.agent.state.kinds import GENERATORS, is_a

CHUNK_BYTES = 1 << 20
_LEAST_SAMPLE = 256  # elements
_SAMPLE_SHARE = 2048  # of the bytes that would have been read whole

Layout = dict[str, Any]
Read = Callable[[int], bytes]


def local_part(tensor: Any) -> Any:
    """This rank's shard under ZeRO-3 or FSDP2. To read more would start a collective."""
    attributes = vars(tensor)
    shard = attributes.get("ds_tensor", getattr(tensor, "_local_tensor", None))
    return tensor if shard is None else shard


def has_bytes(value: Any) -> bool:
    if is_a(value, numpy.ndarray):
        return type(value) is numpy.ndarray and value.dtype.kind not in "OV"
    if not is_a(value, torch.Tensor):
        return True
    tensor = local_part(value)
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_special = tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_conj()
    if not is_plain or is_special or tensor.layout is not torch.strided:
        return False
    return bool(tensor.untyped_storage().nbytes() or not tensor.numel())  # FSDP frees some


def generator_state(generator: Any) -> Any:
    if is_a(generator, torch.Generator):
        return generator.get_state()
    if is_a(generator, random.Random):
        return random.Random.getstate(generator)
    if is_a(generator, numpy.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_generator_state(generator: Any, state: Any) -> None:
    if is_a(generator, random.Random):
        version, words, gauss = state
        random.Random.setstate(generator, (version, tuple(words), gauss))
    elif is_a(generator, (torch.Generator, numpy.random.RandomState)):
        generator.set_state(state)
    else:
        target = getattr(generator, "bit_generator", generator)
        target.state = state


def _generator_bytes(generator: Any) -> bytes:
    state = generator_state(generator)
    if is_a(generator, torch.Generator):
        return bytes(state.numpy().data)
    return json.dumps(state, default=numpy.ndarray.tolist).encode()


def _set_generator(generator: Any, data: bytes) -> None:
    if is_a(generator, torch.Generator):
        set_generator_state(generator, torch.frombuffer(bytearray(data), dtype=torch.uint8))
    else:
        set_generator_state(generator, json.loads(data))


def _device_name(device: Any) -> str:
    """A rank may get another GPU on its next attempt."""
    is_own_gpu = device.type == "cuda" and device.index == torch.cuda.current_device()
    return "cuda" if is_own_gpu else str(device)


def layout_of(value: Any) -> Layout:
    """What `empty` needs, with the number of bytes."""
    if is_a(value, torch.Tensor):
        tensor = local_part(value)
        # Kernels go by the order of the dimensions, as with channels last.
        order = None if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()
        return ({"strides": list(order)} if order else {}) | {
            "shape": list(tensor.shape),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "device": _device_name(tensor.device),
            "bytes": tensor.numel() * tensor.element_size(),
        }
    if is_a(value, numpy.ndarray):
        return {"shape": list(value.shape), "dtype": value.dtype.str, "bytes": value.nbytes}
    if is_a(value, torch.Generator):
        return {"device": _device_name(value.device), "bytes": len(_generator_bytes(value))}
    if is_a(value, GENERATORS):
        algorithm = type(getattr(value, "bit_generator", value)).__name__
        return {"algorithm": algorithm, "bytes": len(_generator_bytes(value))}
    view = memoryview(value)
    return {"dtype": view.format, "bytes": view.nbytes}


def _pieces(value: Any) -> Iterator[Any]:
    """Views of a tensor or an array, in order, none much larger than a chunk."""
    is_tensor = is_a(value, torch.Tensor)
    size_bytes = value.numel() * value.element_size() if is_tensor else value.nbytes
    if size_bytes <= CHUNK_BYTES or not value.shape:
        yield from [value] * bool(size_bytes)
    elif rows := CHUNK_BYTES * len(value) // size_bytes:
        yield from (value[start : start + rows] for start in range(0, len(value), rows))
    else:
        for index in range(len(value)):
            yield from _pieces(value[index, ...])


def _flat_bytes(piece: Any) -> Any:
    if not is_a(piece, torch.Tensor):
        return numpy.ascontiguousarray(piece).reshape(-1).view(numpy.uint8).data
    # Always a copy: `numpy()` would keep the script from ever resizing its tensor.
    flat = torch.empty(piece.shape, dtype=piece.dtype, device="cpu").copy_(piece).view(-1)
    return flat.view(torch.uint8).numpy().data


def chunks_of(value: Any) -> Iterator[Any]:
    if is_a(value, GENERATORS):
        yield _generator_bytes(value)
    elif is_a(value, torch.Tensor):
        yield from map(_flat_bytes, _pieces(local_part(value).detach()))
    elif is_a(value, numpy.ndarray):
        yield from map(_flat_bytes, _pieces(value))
    elif (view := memoryview(value)).nbytes:
        yield from chunks_of(numpy.frombuffer(view, numpy.uint8))


def _sample(value: Any, count: int) -> Any:
    """Evenly spread, and with no copy of the rest."""
    if is_a(value, numpy.ndarray):
        return value.flat[:: value.size // count | 1]
    if value.is_contiguous():
        return value.view(-1)[:: value.numel() // count | 1]
    while value.numel() > count:
        longest = value.shape.index(max(value.shape))
        value = value[(*[slice(None)] * longest, slice(None, None, 2))]
    return value


def checksum(value: Any, whole_bytes: int) -> int:
    """Of all its bytes if they are at most `whole_bytes`, and otherwise of a sample."""
    if is_a(value, GENERATORS):
        return zlib.crc32(_generator_bytes(value))
    if is_a(value, torch.Tensor):
        value = local_part(value).detach()
        size_bytes = value.numel() * value.element_size()
    else:
        value = value if is_a(value, numpy.ndarray) else numpy.frombuffer(value, numpy.uint8)
        size_bytes = value.nbytes
    if size_bytes > whole_bytes:
        value = _sample(value, max(_LEAST_SAMPLE, whole_bytes // _SAMPLE_SHARE))
    found: int = size_bytes & 0xFFFFFFFF
    for piece in _pieces(value):
        found = zlib.crc32(_flat_bytes(piece), found)
    return found


def fill(value: Any, layout: Layout, read: Read) -> None:
    """In place, so that whatever else refers to it sees the change."""
    if is_a(value, GENERATORS):
        _set_generator(value, read(layout["bytes"]))
    elif is_a(value, torch.Tensor):
        with torch.inference_mode(local_part(value).is_inference()):
            for piece in _pieces(local_part(value).detach()):
                data = bytearray(read(piece.numel() * piece.element_size()))
                flat = torch.frombuffer(data, dtype=torch.uint8).view(piece.dtype)
                piece.copy_(flat.reshape(piece.shape))
    elif is_a(value, numpy.ndarray):
        for piece in _pieces(value):
            piece[...] = numpy.frombuffer(read(piece.nbytes), piece.dtype).reshape(piece.shape)
    elif is_a(value, (bytearray, array.array)):
        del value[:]
        extend = value.extend if is_a(value, bytearray) else value.frombytes
        while data := bytearray(read(CHUNK_BYTES)):
            extend(data)
    else:
        fill(numpy.frombuffer(value, numpy.uint8), layout, read)


def empty(kind: type, layout: Layout) -> Any:
    """Raises TypeError for a type that we do not make."""
    if kind in (torch.Tensor, torch.nn.Parameter):
        dtype = getattr(torch, layout["dtype"])
        shape, options = layout["shape"], {"dtype": dtype, "device": layout["device"]}
        if "strides" in layout:
            tensor = torch.empty_strided(shape, layout["strides"], **options)
        else:
            tensor = torch.empty(shape, **options)
        return tensor if kind is torch.Tensor else torch.nn.Parameter(tensor, requires_grad=False)
    if kind is numpy.ndarray:
        return numpy.empty(layout["shape"], layout["dtype"])
    if kind is torch.Generator:
        return torch.Generator(layout["device"])
    if kind is numpy.random.Generator:
        return numpy.random.Generator(getattr(numpy.random, layout["algorithm"])(0))
    if kind in (random.Random, numpy.random.RandomState):
        return kind(0)
    if kind is array.array:
        return array.array(layout["dtype"])
    if kind is bytearray:
        return bytearray()
    raise TypeError(f"we make no {kind.__name__}")
