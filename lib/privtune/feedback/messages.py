"""What passes between the parties, by file or over the network: requests in safetensors, and replies in JSON."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from privtune.errors import InputError
from privtune.feedback.keys import KeyParameters
from privtune.files import write_atomically

MESSAGE_FORMAT = 1
OTHER_MODEL = (
    "The two sides have different models or key parameters. Load the same weights into the same architecture, "
    "and give KeyParameters the same selection."
)


@dataclass(frozen=True)
class Request:
    """`model` is the sender's fingerprint. A file of candidates alone has neither that nor an `id`."""

    candidates: Tensor
    id: str | None = None
    model: str | None = None

    def encode(self) -> bytes:
        metadata = {"format": str(MESSAGE_FORMAT), "id": str(self.id), "model": str(self.model)}
        return safetensors.torch.save({"candidates": self.candidates.contiguous()}, metadata)

    @classmethod
    def decode(cls, content: bytes, source: str) -> "Request":
        try:
            candidates = safetensors.torch.load(content)["candidates"]
            # safetensors reads metadata from files only. Its header is JSON, after 8 bytes that give the length.
            metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")]).get("__metadata__") or {}
        except (safetensors.SafetensorError, KeyError, RuntimeError, ValueError):
            raise not_candidates(source) from None
        if "id" not in metadata:
            return cls(candidates)
        check_format(metadata.get("format"), source)
        if not re.fullmatch(r"[\w-]{1,100}", metadata["id"], re.ASCII):
            raise InputError("A request's id must be 1 to 100 letters, digits, hyphens or underscores.")
        return cls(candidates, metadata["id"], metadata.get("model", ""))


def not_candidates(source: object) -> InputError:
    return InputError(
        f"{source} is not a safetensors file of candidates. Write it with pt.write_request(path, keys, search.ask())."
    )


def check_format(found: Any, source: object) -> None:
    if str(found) != str(MESSAGE_FORMAT):
        raise InputError(
            f"{source} has message format {found}, and this privtune uses {MESSAGE_FORMAT}. Upgrade the older side."
        )


def checked(candidates: Any, keys: KeyParameters, dtype: torch.dtype) -> Tensor:
    """`candidates` as the model will see them. No refusal here depends on the holder's data."""
    candidates = torch.as_tensor(candidates).detach().to("cpu", dtype)
    if candidates.ndim != 2 or candidates.shape[1] != keys.size or len(candidates) == 0:
        raise InputError(
            f"Candidates must have shape [n, {keys.size}] with n at least 1, not {list(candidates.shape)}. "
            "For a single one, pass theta[None]."
        )
    if not math.isfinite(candidates.sum()) and not candidates.isfinite().all():
        raise InputError("A candidate holds NaN or infinity. Lower the search's sigma or step.")
    return candidates


def fingerprint(keys: KeyParameters) -> str:
    """A hash of the model's kinds of layer, its weights and buffers, and the choice of key parameters."""
    layers = [type(module).__name__ for module in keys.model.modules() if not any(module.children())]
    state = {name: value for name, value in keys.model.state_dict().items() if isinstance(value, Tensor)}
    return digest(json.dumps([layers, list(keys.layers), list(state)]), *state.values())


def digest(text: str, *tensors: Tensor) -> str:
    found = hashlib.sha256(text.encode())
    for tensor in tensors:
        found.update(f"{tensor.dtype}{list(tensor.shape)}".encode())
        found.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return found.hexdigest()


def reply_to(request: Request, scores: Tensor) -> str:
    return json.dumps({"format": MESSAGE_FORMAT, "id": request.id, "scores": scores.tolist()})


def scores_for(request: Request, reply: bytes, source: object) -> Tensor:
    """The scores in `reply`, if it answers `request`."""
    try:
        content = json.loads(reply)
        version, answered, scores = (
            content["format"],
            content["id"],
            torch.tensor(content["scores"], dtype=torch.double),
        )
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{source} is not a holder's reply. Ask for the file that holder.answer wrote.") from None
    check_format(version, source)
    if answered != request.id:
        raise InputError(f"{source} answers other candidates, or another model's. Wait for the reply to this request.")
    return scores


def write_request(path: str | Path, keys: KeyParameters, candidates: Any) -> None:
    """Write `candidates` for `holder.answer`. Their content is their id, so writing them again makes a retry."""
    write_atomically(Path(path), _request(keys, candidates).encode())


def read_reply(path: str | Path, keys: KeyParameters, candidates: Any) -> Tensor:
    """The scores that `holder.answer(..., reply=path)` wrote, checked to be those of `candidates`."""
    try:
        return scores_for(_request(keys, candidates), Path(path).read_bytes(), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Wait for the holder's reply.") from None


def _request(keys: KeyParameters, candidates: Any) -> Request:
    model, candidates = fingerprint(keys), checked(candidates, keys, keys.parameters()[0].dtype)
    return Request(candidates, f"{digest(model, candidates)}-0", model)
