import pytest
import torch
import transformers
from torchvision.transforms.functional import normalize

from privtune.data import fairface, pretrained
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


@pytest.fixture
def faces(tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "user_cache_path", lambda name: tmp_path / name)
    return fairface.stand_in(size=28, train=60, validation=3)


def test_features_are_the_class_token_and_the_mean_patch_and_are_computed_once(faces, monkeypatch):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    network = transformers.Dinov2Model(config).eval()
    monkeypatch.setattr(pretrained, "_dinov2", lambda: network)
    features = pretrained.dinov2_features(faces)

    pixels = torch.tensor(faces["train"].x[-1:]).permute(0, 3, 1, 2) / 255
    output = network(normalize(pixels, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    expected = torch.cat([output.pooler_output[0], output.last_hidden_state[0, 1:].mean(dim=0)])
    assert features["train"].shape == (60, 16) and torch.allclose(features["train"][-1], expected, atol=1e-5)

    monkeypatch.setattr(pretrained, "_dinov2", None)
    assert pretrained.dinov2_features(faces)["validation"].equal(features["validation"])


@pytest.mark.parametrize(("offline", "cause"), [("1", "PRIVTUNE_OFFLINE"), ("0", "could not be reached")])
def test_a_missing_model_is_named_with_its_cause(faces, monkeypatch, offline, cause):
    def unreachable(name, local_files_only):
        assert local_files_only == (offline == "1")
        raise OSError

    monkeypatch.setenv("PRIVTUNE_OFFLINE", offline)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", unreachable)
    with pytest.raises(MissingData, match=f"facebook/dinov2-small, and .*{cause}"):
        pretrained.dinov2_features(faces)
