"""The role of each column: as `columns` says, or else by its usual name."""

import fnmatch
import json
import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

from tfrl.base.errors import DataError, suggest
from tfrl.configs.logs import FLAGS, ROLES
from tfrl.datasets.columns import Roles
from tfrl.specs.names import match_key
from tfrl.specs.task import MASK_KEY, OWN_KEY

_USUAL = {  # Where a file has several, the first wins. Flags add up.
    "obs": "obs observation observations state states",
    "action": "actions action acts act",
    "reward": "rewards reward rews rew",
    "episode": "eps_id episode_id episode_ids episode episode_index ep_id",
    "time": "t step timestep time_step episode_step step_id step_index step_idx step_num "
    "step_number frame_index",
    "terminated": "terminated terminateds termination terminations terminal terminals",
    "truncated": "truncated truncateds truncation truncations timeout timeouts episode_terminals",
    "done": "done dones",  # Either of those two.
    "start": "episode_start episode_starts is_first",
    "action_prob": "action_prob action_probability",
    "action_logp": "action_logp infos_action_log_probs",
}
_ROLE = {name: role for role, names in _USUAL.items() for name in names.split()}
VAGUE = "terminal", "timeout"  # Where the inputs are listed, these may be ones that were left out.
_PART = re.compile(rf"({'|'.join(_USUAL['obs'].split() + _USUAL['action'].split())})(_.+|\d+)?")
_TIMING = re.compile(r"(?i)act.*_(time|timestamp|ms|latency)")
_MASK = re.compile(r"(act|actions?)_?masks?(\d+|_.*)?")
_DERIVED = re.compile(  # From the steps, or by RLlib's learner.
    r"next_(obs|observation|state)s?(\d+|_.*)?|new_obs|prev_(action|reward)s?|state_(in|out)_\d+"
    r"|action_(dist_inputs|prob|logp|log_prob)s?(_\d+)?|episode_returns?|unroll_id|advantages"
    r"|value_targets|values_bootstrapped|vf_preds|q_values|weights_seq_no"
)
NO_INPUT = re.compile(r"(infos?|metadata)(_.*)?|(.*_)?(note|comment|remark)s?|version|unnamed_\d+")
_LOOKS = {  # Names that hint at a role. They only ever lead to a question.
    "start": r"(is_?|episode_?)?(first|start|reset|new)(_?(step|episode))?",
    "truncated": r".*(trunc|time_?d?_?out|time_?limit).*|(is_?)?last(_?step)?|step_type",
    "terminated": r"(.*_|is)?(done|termin|finish|game_?over).*"
    r"|(is_?|episode_?)?(end(ed|_.*)?|over)",
    "action_prob": r"(.*_)?(propensity.*|pscore)|((action|behaviou?r|logging)_)?prob(ability)?",
    "time": r"(.*_)?(date|datetime|timestamp)(_.*)?|.*_at|(t|time|ts|tick|clock|.*step)(_\w?s)?",
    "episode": r"(.*_)?(id|idx|index|seed|env|agent|worker|player|site|store|user|customer|patient"
    r"|subject|device|machine|robot|vehicle|run|trial|session|trip|game|stream|traj|trajectory"
    r"|rollout|episode)(_?(name|no|num|number))?",
}


class MisfitError(DataError):
    """The mapping is not for this data."""


class DoubtError(DataError):
    """The data could be misread. `columns` is the mapping that it probably needs."""

    def __init__(self, reasons: list[str], columns: dict[str, Any]) -> None:
        super().__init__(
            "\n".join(reasons) + "\nSay what the columns are. Check this, and paste it:\n"
            f"  {as_flag(columns)}\nA column that does not matter goes under `ignore`."
        )
        self.reasons, self.columns = reasons, columns

    def __reduce__(self) -> Any:
        return type(self), (self.reasons, self.columns)


def as_flag(columns: dict[str, Any]) -> str:
    order = [key for key in dict.fromkeys([*ROLES, *columns]) if key in columns]
    return "--columns=" + shlex.quote(_yaml({key: columns[key] for key in order}))


def _yaml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_yaml(key)}: {_yaml(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_yaml, value))}]"
    is_word = re.fullmatch(r"(?i)(?!(true|false|yes|no|on|off|null)$)[^\W\d][\w./-]*", str(value))
    return value if is_word else json.dumps(value, ensure_ascii=not str(value).isprintable())


class Parts(list[str]):
    """Numbered columns, which make a vector that needs no names."""


class Not(str):
    """A flag's column that is false where the flag is set."""


def plain(name: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=ID|Id)", "_", name).lower()).strip("_")


def listed(source: Any) -> list[str]:
    """The names in a role's source, in order."""
    if isinstance(source, dict):
        return [name for part in source.values() for name in listed(part)]
    return [source] if isinstance(source, str) else [] if source in (None, True) else list(source)


def role_of(name: str, columns: dict[str, Any]) -> str | None:
    """What one name suggests by itself."""
    given = (key for key in ROLES if match_key(name, own := listed(columns.get(key))) in own)
    return next(given, _ROLE.get(plain(name)))


def looks_like(name: str) -> str | None:
    return next((role for role, form in _LOOKS.items() if re.fullmatch(form, plain(name))), None)


def with_more(source: Any, names: list[str]) -> Any:
    if isinstance(source, dict) and MASK_KEY in source:
        return source | {name: name for name in names}
    return listed(source) + names


def resolve(titles: Iterable[str], columns: dict[str, Any], place: str) -> Roles:
    names = list(titles)
    sources = {key: _find(columns[key], key, names, place) for key in ROLES if key in columns}
    free = _without(names, sources)
    vague = VAGUE if "obs" in columns else ()
    for role in [role for role in _USUAL if role not in (*sources, "obs", "action")]:
        by_name = [name for name in free if _ROLE.get(x := plain(name)) == role and x not in vague]
        by_name.sort(key=lambda name: _USUAL[role].split().index(plain(name)))
        if by_name and not (role == "action_logp" and "action_prob" in sources):
            sources[role] = by_name if role in (*FLAGS, "done") else by_name[0]
    ends, cuts = listed(sources.get("terminated")), listed(sources.get("truncated"))
    if ends and cuts and (ends == cuts or _ROLE.get(plain(ends[0])) == "done"):
        sources["done"] = sources.pop("terminated")  # It is true at a time limit too.
        sources = {role: x for role, x in sources.items() if role != "truncated" or ends != cuts}

    free = [name for name in _without(free, sources) if not _DERIVED.fullmatch(plain(name))]
    masks = [name for name in free if _MASK.fullmatch(plain(name))]
    for role in "obs", "action":
        own = listed(sources.get(role))
        matches = ((x, _PART.fullmatch(plain(x))) for x in own + _without(free, masks))
        parts = {name: match for name, match in matches if match and _ROLE[match[1]] == role}
        left = [x for x in _without(list(parts), own) if parts[x][2] and not _TIMING.fullmatch(x)]
        if parts and not own:
            sources[role] = _assemble(role, parts, columns, place)
        elif left and parts.keys() & own:
            reason = f"{place}: {str(left)[1:-1]} would not be used, but may be part of the {role}."
            raise DoubtError([reason], columns | {role: with_more(columns[role], left)})
    if missing := [role for role in ("obs", "action", "reward") if role not in sources]:
        looks = {name: looks_like(name) for name in _without(free, sources)}
        inputs = [
            name for name, look in looks.items() if not (look or NO_INPUT.fullmatch(plain(name)))
        ]
        proposal = {role: inputs if role == "obs" and inputs else "COLUMN" for role in missing}
        if missing != ["obs"]:  # Then no trial can show which of the others matter.
            proposal |= {x: name for name, x in reversed(looks.items()) if x and x not in sources}
        reason = f"{place} has no column for {' or '.join(missing)}. It has {str(names)[:2000]}."
        raise DoubtError([reason], columns | proposal)
    if masks:
        obs = sources["obs"] if isinstance(sources["obs"], dict) else {OWN_KEY: sources["obs"]}
        reason = f"{place}: {masks[0]!r} looks like a mask, which must be part of the observation."
        raise DoubtError([reason], columns | {"obs": obs | {MASK_KEY: masks}})
    _pair_next(sources, _without(names, sources.get("ignore")), place)
    watched = _without(free, sources)
    sources = {
        role: sources[role] for role in (*ROLES, "done") if role in sources.keys() - {"ignore"}
    }
    for name in {x for x, count in Counter(names).items() if count > 1} & set(listed(sources)):
        raise DataError(f"{place} has two columns called {name!r}. Rename one.")
    for role in "action", "reward":
        for name in set(listed(sources[role])) & set(listed(sources["obs"])):
            raise DataError(f"{place}: {name!r} is the {role}, so take it out of `columns.obs`.")
    as_text = [match_key(name, names) for name in columns.get("categories", ())]
    as_text += [sources.get("next_obs", {}).get(name, name) for name in as_text]
    return Roles(sources, names, watched, as_text + listed(sources.get("episode")))


def _without(names: list[str], source: Any) -> list[str]:
    taken = set(listed(source))
    return [name for name in names if name not in taken]


def _find(given: Any, key: str, names: list[str], place: str) -> Any:
    """A role's columns as the file spells them."""
    if isinstance(given, dict):
        return {part: _find(x, key, names, place) for part, x in given.items()}
    if key in FLAGS and str(given).startswith("not ") and match_key(given, names) not in names:
        return Not(_find(given[4:], key, names, place))
    if isinstance(given, list):
        globs = [(x not in names and "*" in x and fnmatch.filter(names, x)) or [x] for x in given]
        return [_find(name, key, names, place) for glob in globs for name in glob]
    if (
        (name := match_key(given or "Unnamed: 0", names)) in names
        or key == "ignore"
        or given is True
    ):
        return name
    is_garbled = re.search("[\udc80-\udcff]", "".join(names))
    hint = "Save the file as UTF-8." if is_garbled else suggest(given, names)
    raise MisfitError(f"{place} has no column {given!r}, which `columns.{key}` names. {hint}")


def _pair_next(sources: dict[str, Any], names: list[str], place: str) -> None:
    """Makes `next_obs` a dict from each column of the observation to that of the next one."""
    own, by_plain = listed(sources["obs"]), {plain(name): name for name in names}
    if (given := listed(sources.pop("next_obs", None))) and len(given) != len(own):
        raise MisfitError(f"{place}: `columns.next_obs` needs a column for each of {own}.")
    for word in "next", "new":
        twins = given or [by_plain.get(f"{word}_{plain(name)}", "") for name in own]
        if all(twins) and not set(twins) & set(own):
            sources["next_obs"] = dict(zip(own, twins, strict=True))


def _assemble(role: str, parts: dict[str, re.Match], columns: dict[str, Any], place: str) -> Any:
    """obs_0, obs_1 are a vector; obs_speed, obs_arm_0, obs_arm_1 are a dict."""
    groups: dict[str, list[tuple[int, str]]] = {}
    for name, match in parts.items():
        suffix = (match[2] or "").lstrip("_")
        number = re.fullmatch(r"(?:(.*)_)?(\d{1,9})", suffix)
        key, index = (number[1] or "", int(number[2])) if number else (suffix, -1)
        groups.setdefault(key, []).append((index, name))
    tree: dict[str, Any] = {}
    for key, members in groups.items():
        indices, names = zip(*sorted(members), strict=True)
        if indices == (-1,):
            tree[key] = names[0]
        elif indices in (tuple(range(len(names))), tuple(range(1, len(names) + 1))):
            tree[key] = Parts(names)
    twins = {re.sub(r"_next(?![a-z])", "", plain(x)): x for x in parts if "_next" in plain(x)}
    now = [name for name in parts if name not in twins.values()]
    is_one = len({match[1] for match in parts.values()}) == 1 and ("" not in tree or len(tree) == 1)
    proposal: dict[str, Any] = {role: list(parts)}
    if role == "obs" and twins.keys() == set(map(plain, now)):
        proposal = {role: now, "next_obs": [twins[plain(name)] for name in now]}
    elif is_one and len(tree) == len(groups):
        return tree.get("", tree)
    elif timings := [name for name in parts if _TIMING.fullmatch(name)]:
        acts, ignore = _without(list(parts), timings), listed(columns.get("ignore")) + timings
        proposal = {role: acts[0] if len(acts) == 1 else acts, "ignore": ignore}
    reason = f"{place}: it is not clear how {str(list(parts))[:2000]} make up the {role}."
    raise DoubtError([reason], columns | proposal)
