"""Optimizers that torch lacks. They are fit to train with, and the registry checks each."""

from .adam import Adam
from .identity import ParameterProblem
from .lars import LARS, compute_adaptive_lr
from .loss_scaler import LossScaler
from .master_weights import MasterWeights
from .precision import Precision

__all__ = ["LARS", "Adam", "LossScaler", "MasterWeights", "ParameterProblem", "Precision", "compute_adaptive_lr"]
