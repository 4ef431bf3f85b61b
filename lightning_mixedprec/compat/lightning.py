"""The binding: every name of Lightning's enters the package here. See Note [Two namespaces]."""

import lightning
from lightning.fabric.plugins.environments import SLURMEnvironment
from lightning.fabric.utilities.data import sized_len
from lightning.fabric.utilities.device_dtype_mixin import _update_properties
from lightning.fabric.utilities.distributed import (
    DistributedSamplerWrapper,
    _init_dist_connection,
    _sync_ddp_if_available,
)
from lightning.fabric.utilities.imports import _IS_INTERACTIVE
from lightning.fabric.utilities.seed import reset_seed
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.fabric.utilities.types import _PATH
from lightning.pytorch import Callback, LightningModule, Trainer, seed_everything
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    ModelCheckpoint,
    ModelPruning,
    OnExceptionCheckpoint,
    StochasticWeightAveraging,
    ThroughputMonitor,
    WeightAveraging,
)
from lightning.pytorch.core import saving
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.loops.fetchers import _DataFetcher, _PrefetchDataFetcher
from lightning.pytorch.plugins import (
    CheckpointIO,
    ClusterEnvironment,
    DoublePrecision,
    HalfPrecision,
    MixedPrecision,
    Precision,
    TransformerEnginePrecision,
)
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import (
    DDPStrategy,
    DeepSpeedStrategy,
    ParallelStrategy,
    SingleDeviceStrategy,
    Strategy,
)
from lightning.pytorch.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from lightning.pytorch.strategies.launchers.subprocess_script import _SubprocessScriptLauncher
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import GradClipAlgorithmType, rank_zero_info, rank_zero_only, rank_zero_warn
from lightning.pytorch.utilities.combined_loader import _SUPPORTED_MODES
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from lightning.pytorch.utilities.types import STEP_OUTPUT
from lightning.pytorch.utilities.warnings import PossibleUserWarning

__all__ = [
    "STEP_OUTPUT",
    "_IS_INTERACTIVE",
    "_PATH",
    "_SUPPORTED_MODES",
    "Accelerator",
    "BaseFinetuning",
    "Callback",
    "CheckpointIO",
    "ClusterEnvironment",
    "DDPStrategy",
    "DeepSpeedStrategy",
    "DistributedSamplerWrapper",
    "DoublePrecision",
    "GradClipAlgorithmType",
    "HalfPrecision",
    "LightningModule",
    "LightningOptimizer",
    "MisconfigurationException",
    "MixedPrecision",
    "ModelCheckpoint",
    "ModelPruning",
    "OnExceptionCheckpoint",
    "ParallelStrategy",
    "PossibleUserWarning",
    "Precision",
    "SIGTERMException",
    "SLURMEnvironment",
    "SingleDeviceStrategy",
    "StochasticWeightAveraging",
    "Strategy",
    "ThroughputMonitor",
    "TorchCheckpointIO",
    "Trainer",
    "TrainerFn",
    "TransformerEnginePrecision",
    "WeightAveraging",
    "_CheckpointConnector",
    "_DataFetcher",
    "_MultiProcessingLauncher",
    "_PrefetchDataFetcher",
    "_SubprocessScriptLauncher",
    "_init_dist_connection",
    "_sync_ddp_if_available",
    "_update_properties",
    "get_available_flops",
    "is_overridden",
    "is_param_in_hook_signature",
    "lightning",
    "rank_zero_info",
    "rank_zero_only",
    "rank_zero_warn",
    "reset_seed",
    "saving",
    "seed_everything",
    "sized_len",
]
