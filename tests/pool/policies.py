"""Policies in a module that workers import, whose globals a test changes after that."""

import torch

ACTION = 0
table = torch.zeros(1, dtype=torch.int64)


def from_globals(td):
    return (_constant() + table).expand(len(td))


def _constant():
    return ACTION


class FromMethod:
    def __call__(self, td):
        return from_globals(td)
