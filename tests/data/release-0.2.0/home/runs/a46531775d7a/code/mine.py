import torch
from torch import nn

import muond


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cls_token = nn.Parameter(torch.randn(1, 1, 8))
        self.pos_embed = nn.Parameter(torch.randn(1, 5, 8))
        self.patches = nn.Conv1d(2, 8, 3, stride=3)
        self.norm = nn.BatchNorm1d(8)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.norm(self.patches(x)).mT
        x = torch.cat([self.cls_token.expand(len(x), 1, 8), x], 1) + self.pos_embed
        return self.head(self.attention(x, x, x)[0][:, 0])


def samples():
    return [(x, int(x[0, :3].argmax())) for x in torch.randn(24, 2, 12)]


def loss(net, batch):
    return nn.functional.cross_entropy(net(batch[0]), batch[1])


def build():
    return muond.Task(Net(), samples(), samples()[:4], loss=loss)


def in_jax():
    import jax.numpy as jnp

    shapes = {"query": (12, 2, 4), "lm_head": (8, 3)}
    tree = {name: {"kernel": torch.randn(shape).numpy()} for name, shape in shapes.items()}

    def squares(tree, batch, key):
        hidden = jnp.tanh(batch[0][:, 0] @ tree["query"]["kernel"].reshape(12, 8))
        return jnp.mean((hidden @ tree["lm_head"]["kernel"] - batch[1][:, None]) ** 2)

    return muond.JaxTask(tree, samples(), loss=squares)
