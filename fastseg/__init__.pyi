from . import boxes as boxes
from . import soft as soft
from .api.benchmarking import benchmark as benchmark
from .api.cohort import score_cohort as score_cohort
from .api.pair import confusion_matrix as confusion_matrix
from .api.pair import dice as dice
from .api.pair import fbeta as fbeta
from .api.pair import hausdorff as hausdorff
from .api.pair import iou as iou
from .api.pair import score as score
from .api.pair import surface_dice as surface_dice
from .api.raters import compare_raters as compare_raters
from .api.run import Run as Run
from .api.run import open_run as open_run
from .api.scorer import Scorer as Scorer
from .cohort.conversion import convert as convert
from .engine.transform import distance_transform as distance_transform
from .errors import ExecutionError as ExecutionError
from .errors import FastsegError as FastsegError
from .errors import InputError as InputError

__version__: str
