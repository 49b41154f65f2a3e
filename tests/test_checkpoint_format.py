import shutil
from pathlib import Path

import torch
from torch import nn

from privtune.leakage.recipes import Recipe
from privtune.leakage.training import Network, Schedule, train
from privtune.models import seeded
from privtune.models.heads import head


def trained(start, folder=None):
    """The weights after two epochs. `start` spoils the initial ones, so that only a checkpoint can mend them."""
    with seeded(0):
        network = Network(nn.Sequential(nn.Flatten(), nn.Linear(12, 3)), head("Linear", 3, 2, 4), 2)
        images, labels = torch.rand(40, 3, 4, 4), torch.arange(40) % 2
    if start:
        nn.init.constant_(network.body[1].weight, start)
    train(network, images, labels, Recipe(10, "cross-entropy", "Adam", 0.01), 2, Schedule(2, ()), 0, folder)
    return network.state_dict()


def test_a_checkpoint_of_format_1_resumes_with_its_weights_and_its_optimiser(tmp_path):
    shutil.copy(Path(__file__).parent / "formats" / "checkpoint-1.safetensors", tmp_path / "1.safetensors")
    torch.testing.assert_close(trained(start=9.0, folder=tmp_path), trained(start=None), atol=1e-4, rtol=0)
