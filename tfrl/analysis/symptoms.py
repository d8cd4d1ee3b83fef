"""What a run's metrics say is wrong with it. Each check gives a finding, or None."""

import math
from typing import NamedTuple

import numpy as np

from tfrl.analysis.curves import Run
from tfrl.analysis.progress import Progress, column
from tfrl.base.schedules import value_at
from tfrl.configs.common import Config
from tfrl.configs.wrappers import has_atari


class Finding(NamedTuple):
    code: str
    evidence: str
    advice: str


def _early(run: Run, key: str) -> np.ndarray:
    values = column(run, key)
    return values[: max(len(values) // 3, 3)]


def _returns(progress: Progress) -> str:
    if math.isnan(progress.first):
        return ""
    peak = f", after a best of {progress.best:.4g}" * bool(progress.has_fallen)
    return f" The mean return went from {progress.first:.4g} to {progress.last:.4g}{peak}."


def _lr(run: Run, config: Config) -> tuple[float, float]:
    """The run's highest learning rate, and the usual one."""
    steps = np.linspace(0, column(run, "timesteps_total").max(initial=0), 50)
    usual = 3e-4 if has_atari(config.wrappers) else type(config).model_fields["lr"].default
    return max(value_at(config.lr, step) for step in steps), value_at(usual, 0)


def no_reward(run: Run, config: Config, progress: Progress) -> Finding | None:
    each = column(run, "step_reward_mean")
    returns = np.concatenate([column(run, f"episode_reward_{end}") for end in ("min", "max")])
    if not len(each) or np.ptp(each) > 1e-6 * abs(each[0]) or len(set(returns.round(6))) > 1:
        return None
    agents = {x for row in run.results for key, x in row.items() if key.startswith("agent_reward")}
    if len(agents) > 1:  # Rivals earn something, though it sums to the same.
        return None
    steps = column(run, "timesteps_total")[-1]
    if steps < 2000:  # Too few for episodes to have shown their differences.
        return None
    ending = f", and every episode returned {returns[0]:g}" if len(returns) else ""
    bonus = "--set=exploration_bonus=true, " * bool(
        config.online and not config.online.exploration_bonus
    )
    return Finding(
        "no_reward",
        f"All {steps:,.0f} steps had a reward of {each[0]:g}{ending}, so no action has looked "
        "better than another.",
        f"Check that the environment ever gives a reward. Then try {bonus}a reward for getting "
        "closer, or an easier version of the task and --init_from.",
    )


def updates_too_large(run: Run, config: Config, progress: Progress) -> Finding | None:
    (lr, usual), kl = _lr(run, config), _early(run, "learner/kl")
    is_poor = progress.is_stalled or progress.has_fallen
    if len(kl) and (np.median(kl) > 0.15 or kl[:10].max() > (0.3 if is_poor else 1.0)):
        evidence = (
            f"Early updates moved the policy by a KL divergence of up to {kl.max():.2g}, where "
            "0.01 to 0.03 is usual."
        )
    elif lr >= (8 if is_poor else 30) * usual:
        evidence = f"The learning rate is {lr:g}, which is {lr / usual:.0f} times the default."
    else:
        return None
    count = run.settings.get("num_epochs", 0)
    epochs = f", and fewer `num_epochs` than {count}" * (count > 10)
    advice = f"Try --set=lr={min(lr / 10, usual):.2g}{epochs}."
    return Finding("updates_too_large", evidence + _returns(progress), advice)


def updates_too_small(run: Run, config: Config, progress: Progress) -> Finding | None:
    (lr, usual), kl = _lr(run, config), _early(run, "learner/kl")
    clip = value_at(config.schedules().get("clip_param", 1.0), 0)
    if len(kl) and np.percentile(kl, 75) < 3e-4 and (lr <= usual / 5 or clip < 0.03):
        evidence = (
            f"An update moves the policy by a KL divergence of {np.median(kl):.1g}, where 0.01 is "
            "usual."
        )
    elif lr <= usual / (8 if progress.is_stalled else 50):
        evidence = f"The learning rate is {lr:g}, and the default is {usual:g}."
    else:
        return None
    advice = "Try --set=clip_param=0.2." if clip < 0.03 else f"Try --set=lr={usual:g}."
    return Finding("updates_too_small", evidence + _returns(progress), advice)


def entropy_collapsed(
    run: Run, config: Config, progress: Progress, size: int, is_constant: bool
) -> Finding | None:
    """`size` counts continuous elements. `is_constant` is whether one action is always played."""
    steps, entropy = run.series("timesteps_total", "learner/entropy")
    if len(entropy) < 4 or not (progress.is_stalled or progress.has_fallen or is_constant):
        return None
    is_gone = entropy < (entropy[0] - 2.0 * size if size else 0.1 * entropy.max())
    if is_gone[len(entropy) // 2 :].mean() < 0.8:
        return None
    always = " It always plays the same action." * is_constant
    key, more = "target_entropy", 0.0
    if (coeff := config.schedules().get("entropy_coeff")) is not None:
        key, more = "entropy_coeff", max(3 * value_at(coeff, 0), 0.05)
    return Finding(
        "entropy_collapsed",
        f"The policy's entropy fell from {entropy[0]:.2f} to {entropy[is_gone][0]:.2f} by step "
        f"{steps[is_gone][0]:,.0f}, so it no longer tries anything else.{always}"
        + _returns(progress),
        f"Start again with --set={key}={more:.2g}, or with a lower `lr`.",
    )


def value_explains_nothing(run: Run, config: Config, progress: Progress) -> Finding | None:
    explained, lengths = column(run, "learner/explained_variance"), column(run, "episode_len_mean")
    # In episodes of a step or two, there may be nothing to predict.
    if len(explained) < 10 or np.percentile(explained, 90) > 0.02 or not np.any(lengths > 5):
        return None
    is_off = not run.settings.get("vf_loss_coeff", 1)
    if not (is_off or progress.is_stalled):
        return None
    fix = "--set=vf_loss_coeff=1" if is_off else "a lower `gamma`, or `critic_keys`"
    return Finding(
        "value_explains_nothing",
        f"The value function explains {np.median(explained):.0%} of the variance of its targets, "
        "and hardly ever more, so advantages are mostly noise.",
        f"Try {fix if config.normalize_rewards else '--set=normalize_rewards=true'}.",
    )


def slow_environment(run: Run, config: Config, progress: Progress) -> Finding | None:
    keys = "time_env_s", "time_this_iter_s", "timesteps_this_iter"
    env, total, steps = (column(run, key)[1:].sum() for key in keys)  # The first compiles.
    if not (total and steps and env / total > 0.75 and env / steps > 7e-4):
        return None
    return Finding(
        "slow_environment",
        f"The environment takes {env / total:.0%} of the time, {1000 * env / steps:.2g} ms a step.",
        "Speed it up, spread it over more cores with --num_workers, or use --algo=sac or dqn, "
        "which need fewer steps.",
    )
