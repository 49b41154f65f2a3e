"""ARL (Li et al., 2019): fine-tune the body against an adversary that keeps learning."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from privtune.leakage.defences.base import Defence, Examples, descend, trainable
from privtune.leakage.defences.examples import private_classes
from privtune.leakage.training import Network, class_weights
from privtune.models.gradients import Gradients
from privtune.models.heads import head
from privtune.models.training import seeded

_REPLIES = 3  # the adversary's steps for each of the network's; one that lags behind is only dodged


@dataclass(frozen=True)
class ARL(Defence):
    """The network lowers its own loss minus `weight` times the adversary's."""

    weight: float = 10.0
    rate: float = 1e-3
    epochs: int = 3

    def apply(self, network: Network, examples: Examples, hidden: int, seed: int) -> Network:
        network, weights = copy.deepcopy(network), class_weights(private_classes(examples, len(examples.main)))
        width = network.embed(examples.images[:2]).shape[1]
        with seeded(seed):
            # Normalised, so that the network cannot win by changing its embedding's scale.
            adversary = nn.Sequential(nn.BatchNorm1d(width, affine=False), head("Linear", width, len(weights), hidden))
            optimizer = torch.optim.Adam(
                adversary.to(weights.device).parameters(), max(1e-3, 3 * self.rate), fused=True
            )

            def adversarys_loss(embeddings: Tensor, index: Tensor) -> Tensor:
                return functional.cross_entropy(adversary(embeddings), examples.private[index], weights)

            def networks_loss(index: Tensor) -> tuple[Tensor, Tensor]:
                embeddings, labels = network.augmented(examples.images[index]), examples.main[index]
                # Making the adversary worse than chance hides nothing, and the reward for it has no end.
                hidden_well = adversarys_loss(embeddings, index).clamp(max=math.log(len(weights)))
                own = functional.cross_entropy(network.head(embeddings, labels), labels)
                return own - self.weight * hidden_well, embeddings

            move = Gradients(networks_loss, trainable(network))
            reply = Gradients(adversarys_loss, adversary.parameters())

            def one_round(index: Tensor) -> None:
                embeddings = move(index)[1]
                for _ in range(_REPLIES):
                    reply(embeddings, index)
                    optimizer.step()

            descend(network, one_round, len(examples.main), self.rate, self.epochs)
        return network
