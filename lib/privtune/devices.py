"""Choose the torch device at run time."""

import torch

from privtune.errors import InputError


def resolve_device(name: str | torch.device = "auto") -> torch.device:
    """The device called `name`, checked to exist. "auto" is the GPU if there is one, else the CPU."""
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"Unknown device '{name}'. Use auto, cpu, cuda or cuda:N.") from None
    if device.type != "cpu":
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        found = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
        if (device.index or 0) >= found:
            raise InputError(
                f"Device '{name}' is not available: PyTorch sees {found} {device.type} device(s) here. "
                "Use cpu, or auto to take a GPU only where there is one."
            )
    return device


def default_memory(device: torch.device) -> int:
    """The bytes that one piece of work may take: half of what a GPU has free, or else 2 GiB."""
    return torch.cuda.mem_get_info(device)[0] // 2 if device.type == "cuda" else 2**31


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The precision that a surrounding `torch.autocast` asks of `device`, if there is one."""
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if enabled else None


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports a failed allocation on the CPU as a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def worthwhile(device: torch.device, weights: int) -> torch.device:
    """Where to train a network of so many `weights`: a tiny one is done sooner on the CPU."""
    return device if weights >= 2**20 else torch.device("cpu")
