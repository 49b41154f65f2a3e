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
