"""RLlib's `SampleBatch`, as far as the Decision Transformer's policy uses it."""


class SampleBatch(dict):
    """A dict of arrays, and the names of its columns."""

    OBS = CUR_OBS = "obs"
    NEXT_OBS = "new_obs"
    ACTIONS = "actions"
    REWARDS = "rewards"
    TERMINATEDS = "terminateds"
    TRUNCATEDS = "truncateds"
    DONES = "dones"
    EPS_ID = "eps_id"
    T = "t"
    RETURNS_TO_GO = "returns_to_go"
    ATTENTION_MASKS = "attention_masks"
    ACTION_DIST_INPUTS = "action_dist_inputs"
