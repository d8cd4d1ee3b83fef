"""The plain policy gradient, REINFORCE (Williams 1992)."""

from tfrl.algos.a2c import A2CLearner
from tfrl.learning.batch import Batch, Scalars
from tfrl.ops.compiling import Tensors
from tfrl.specs.fragment import Fragment


class PGLearner(A2CLearner):
    """Weights each action by the return that followed it, less the batch's mean.

    The value is no baseline here. It only completes the returns that a time limit or the end of a
    fragment cuts short, which would otherwise look like failures.
    """

    def prepare(self, fragment: Fragment, settings: Scalars) -> tuple[Batch, Tensors]:
        return self.with_advantages(fragment, settings, lam=1, baseline=False)
