"""Optimizers' update rules, as pure functions.

A rule takes one parameter, its gradient and its state before the step, and returns the new parameter and state. The
state is empty before the first step, and `step` counts from 1. Names and defaults are torch's, where torch has the
optimizer. Every function in this folder that takes `param, grad, state` can be named as a case's `reference`.
"""

from torch import Tensor

State = dict[str, Tensor]
Number = Tensor | float
