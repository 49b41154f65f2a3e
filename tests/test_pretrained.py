import pytest
import torch

from privtune.data import pretrained
from privtune.errors import MissingData


def test_offline_the_imagenet_weights_come_from_their_file_or_not_at_all(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(pretrained, "resnet50", lambda weights: weights.name)
    with pytest.raises(MissingData, match="PRIVTUNE_OFFLINE") as caught:
        pretrained.imagenet_resnet50()
    file = tmp_path / "checkpoints" / "resnet50-0676ba61.pth"
    assert str(file) in str(caught.value)
    file.parent.mkdir()
    file.touch()
    assert pretrained.imagenet_resnet50() == "IMAGENET1K_V1"
