from .common.arguments import import_object as import_object
from .common.console import figure as figure, plain as plain, say as say
from .common.errors import Failure as Failure, RunError as RunError, UsageError as UsageError, unknown as unknown
from .common.fingerprints import fingerprint_function as fingerprint_function
from .common.periods import Period as Period, Span as Span, parse_period as parse_period, parse_seconds as parse_seconds
from .common.settings import to_sort_key as to_sort_key
from .common.system import count_cpus as count_cpus
from .data.batch import Batch as Batch, Split as Split
from .data.sources import digits as digits, fashion_mnist as fashion_mnist, split_indices as split_indices
from .data.splits import Data as Data
from .distributed.mirrored import Mirrored as Mirrored
from .distributed.multi_worker import MultiWorker as MultiWorker
from .distributed.single import Cluster as Cluster
from .hooks.events import Evaluation as Evaluation
from .hooks.specs import Plugin as Plugin, hookimpl as hookimpl, hookspec as hookspec
from .storage.append_log import JsonLog as JsonLog, truncate_log as truncate_log
from .storage.atomic import tidy as tidy, write_csv as write_csv, write_json as write_json, write_whole as write_whole
from .storage.checkpoint_format import Checkpoint as Checkpoint
from .storage.layer_paths import named_layers as named_layers, named_weights as named_weights
from .storage.weights import load as load, weights_sha256 as weights_sha256
from .tasks.metrics import PerClass as PerClass
from .tasks.phases import Phase as Phase
from .tasks.schedules import Constant as Constant, Cosine as Cosine, Piecewise as Piecewise, Schedule as Schedule
from .tasks.series import Derive as Derive, Evaluator as Evaluator, Series as Series
from .tasks.supervised import Supervised as Supervised
from .tasks.task import Loss as Loss, Task as Task, Update as Update
from .trainer import Trainer as Trainer
from .training.run import Run as Run
