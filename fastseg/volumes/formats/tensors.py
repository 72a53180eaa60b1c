"""PyTorch tensors, read through their methods so that torch is never imported."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fastseg.errors import InputError
from fastseg.volumes.model import ArrayVolume

# Accelerators implement the comparisons and reductions that fastseg uses for these dtypes.
_REDUCIBLE_DTYPES = (
    *("bool", "uint8", "int8", "int16", "int32", "int64"),
    *("bfloat16", "float16", "float32", "float64"),
)


class TensorVolume(ArrayVolume):
    """A tensor that NumPy cannot view: one on an accelerator, or one of bfloat16.

    The engine reduces its channels without converting it. Any other use of `array` copies it.
    """

    def __init__(self, tensor: Any, template: ArrayVolume) -> None:
        vars(self).update(vars(template))
        self.tensor = tensor.reshape(vars(self).pop("array").shape)

    @functools.cached_property
    def array(self) -> np.ndarray:  # type: ignore[override]
        """The values in host memory; their dtype may be narrower than `dtype`."""
        return copy_to_host(self.tensor)

    @property
    def is_on_device(self) -> bool:
        return is_on_device(self.tensor)


def is_on_device(tensor: Any) -> bool:
    return bool(tensor.device.type != "cpu")


def get_dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def open_tensor(tensor: Any, name: str) -> Any:
    """Return a NumPy view of `tensor`, or else a plain tensor to pass to `build_volume`."""
    tensor = (tensor.as_tensor() if hasattr(tensor, "as_tensor") else tensor).detach()
    if tensor.device.type == "meta":
        raise InputError(name, "the tensor is on the meta device", "Pass a tensor that has values")
    if tensor.is_floating_point() and tensor.element_size() == 1:
        tensor = tensor.float()
    dtype_name = get_dtype_name(tensor)
    is_reducible = dtype_name in _REDUCIBLE_DTYPES and str(tensor.layout) == "torch.strided"
    if is_reducible and (is_on_device(tensor) or dtype_name == "bfloat16"):
        return tensor
    return tensor_to_array(tensor, name)


def build_volume(data: Any, make_volume: Callable[[np.ndarray], ArrayVolume]) -> ArrayVolume:
    """Apply `make_volume` to an array, or to the shape and dtype of a result of `open_tensor`."""
    if isinstance(data, np.ndarray):
        return make_volume(data)
    # With equal strides only axes of length 1 are reordered, so a reshape gives the same view.
    dtype = get_dtype_name(data).replace("bfloat16", "float32")
    return TensorVolume(data, make_volume(np.broadcast_to(np.zeros((), dtype), data.shape)))


def copy_to_host(tensor: Any) -> np.ndarray:
    """Return the values of `tensor`. From an accelerator, small integers are copied as bytes."""
    if is_on_device(tensor) and tensor.element_size() > 1:
        narrowed = tensor.byte()
        if narrowed.type_as(tensor).equal(tensor):
            return narrowed.cpu().numpy()
    return tensor_to_array(tensor, "tensor")


def read_array(value: Any, name: str = "tensor") -> np.ndarray:
    """Return an array or a tensor, such as an affine, as a NumPy array."""
    return tensor_to_array(value, name) if hasattr(value, "detach") else np.asarray(value)


def tensor_to_array(tensor: Any, name: str) -> np.ndarray:
    """Return a CPU tensor's own memory, or a float32 copy for bfloat16, which NumPy lacks."""
    try:
        tensor = tensor.detach().cpu()
        return (tensor.float() if get_dtype_name(tensor) == "bfloat16" else tensor).numpy()
    except (TypeError, RuntimeError) as error:
        if is_on_device(tensor) and tensor.device.type != "meta":
            raise  # a failure of the accelerator is not the input's fault
        raise InputError(
            name,
            f"NumPy cannot view this tensor ({error})",
            "Pass a dense tensor of a standard type, such as tensor.float()",
        ) from error
