"""A policy that a server runs, known only by what the server says of it."""

import collections
import functools
import logging
import time
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from tfrl.base.errors import CheckpointError, DataError, Error
from tfrl.serving.address import Address
from tfrl.serving.policy import Decided, Policy, Requests
from tfrl.serving.transports import Arrays, CallError, Grpc, Rest
from tfrl.specs.description import Description

# A tag rides at the end of the state, so it survives however the state is stored: the version's
# 64 bits and its mark's 32, in parts small enough for float32. The mark is a checksum of the
# description, which differs if the version's number has been given to other weights.
_SHIFTS = (80, 64, 48, 32, 16, 0)
_REUSED = "Its number now belongs to another model."


class NotServedError(CheckpointError):
    """The server has no such model, or no such version of it."""


class Server:
    """Calls with a deadline and retries. The server keeps no state, so any call can be repeated."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self._transport = (Rest if address.scheme.startswith("http") else Grpc)(address)

    def version(self) -> int:
        return self._call(self._transport.version)

    def predict(self, version: int, signature: str, inputs: Arrays) -> Arrays:
        return self._call(functools.partial(self._transport.predict, version, signature, inputs))

    def describe(self, version: int) -> bytes:
        outputs = self.predict(version, "describe", {"request": np.ones(1, bool)})
        text = next(iter(np.ravel(outputs.get("description", ()))), b"")
        return bytes(text) if isinstance(text, bytes) else str(text).encode(errors="replace")

    def policy(self, version: int, text: bytes) -> Policy:
        """A policy that calls this version, whose description is `text`, and no other."""
        about = Description.from_text(text, self.address)
        policy = Policy(about, functools.partial(self.predict, version))
        policy.version = version
        return policy

    def _call(self, attempt: Callable[[float], Any]) -> Any:
        address, retries = self.address, 0
        deadline = time.monotonic() + address.timeout_s
        while True:
            try:
                return attempt(deadline)
            except CallError as error:
                if not error.passing:
                    kind = NotServedError if error.not_found else Error
                    raise kind(f"The call to {address} failed: {error.reason}.") from None
                pause = min(0.1 * 2**retries, 2.0)
                if retries == address.retries or time.monotonic() + pause >= deadline:
                    raise Error(
                        f"The call to {address} failed after {retries} retries (timeout_s="
                        f"{address.timeout_s:g}, retries={address.retries}): {error.reason}."
                    ) from None
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                raise Error(f"{address} does not answer as TF Serving does: {error!r}") from None
            time.sleep(pause)
            retries += 1


class RemotePolicy(Policy):
    """Each episode starts on the version that the address stands for then, and stays on it while
    that is served.

    `description` and `run` are those of the version that was being served when this was made.
    """

    def __init__(self, address: Address) -> None:
        self._server = Server(address)
        self._policy = functools.lru_cache(64)(self._server.policy)
        self._known: dict[int, tuple[int, bytes]] = {}  # Each version's last mark and description.
        _, first = self._on_current(self._at)
        super().__init__(first.description, first.run)
        self.version, self._moved, self._outdated = first.version, set[int](), set[int]()

    def _decide(self, requests: Requests, explore: bool | None, target: Any) -> list[Decided]:
        starting, groups = {}, collections.defaultdict[bytes, Requests](dict)
        for row, (obs, state, *rest) in requests.items():
            if state is None:
                starting[row] = requests[row]
            else:
                tag, own = _split(state)
                groups[tag][row] = obs, own, *rest
        by_tag = {self._parsed(tag): group for tag, group in groups.items()}
        decided: list[Decided] = []

        def on(version: int, mark: int, policy: Policy, group: Requests) -> Decided:
            policy._random = self._random
            (answer,) = policy._decide(dict(sorted(group.items())), explore, target)
            tag = np.array([(version << 32 | mark) >> shift & 0xFFFF for shift in _SHIFTS], "f4")
            tags = np.broadcast_to(tag, (len(group), len(tag)))
            return answer._replace(states=np.concatenate([answer.states, tags], 1))

        def start(version: int, starting: Requests, gone: dict[int, Requests]) -> Decided:
            """On the served version, in one call with the episodes that are on it already."""
            mark, policy = self._at(version)
            for old, group in gone.items():
                starting = starting | self._afresh(group, old, policy)
            answer = on(version, mark, policy, starting | by_tag.get((version, mark), {}))
            by_tag.pop((version, mark), None)
            return answer

        if starting:
            decided.append(self._on_current(lambda version: start(version, starting, {})))
        gone: dict[int, Requests] = collections.defaultdict(dict)
        while by_tag:
            (version, mark), group = by_tag.popitem()
            try:
                decided.append(on(version, *self._at(version, mark), group))
            except NotServedError as error:
                if self._server.address.version is not None:
                    raise _gone(version, error) from None
                gone[version] |= group
        # TF Serving unloads withdrawn versions from the lowest, so a later one may be going too.
        patience = 10 * bool(gone.keys() - self._outdated)
        while gone:
            try:
                return [*decided, self._on_current(lambda version: start(version, {}, gone))]
            except CheckpointError:
                if (patience := patience - 1) < 0:
                    self._outdated |= gone.keys()
                    raise
                time.sleep(0.2)
        return decided

    def _afresh(self, group: Requests, old: int, served: Policy) -> Requests:
        """Episodes whose version is gone, as new ones. A memory is given up only in a rollback."""
        about, version = served.description, served.version or 0
        has_memory = any(len(x[1]) > about.task.action_size for x in group.values())
        if has_memory and old <= version and old not in about.withdrawn:
            moved = f"The server has moved on to version {version}."
            raise _gone(old, _REUSED if old == version else moved)
        if old not in self._moved:
            self._moved.add(old)
            logging.getLogger("tfrl").warning(
                "Version %d is no longer served, so its episodes go on with version %d%s.",
                *(old, version, ", each with an empty memory" * has_memory),
            )
        return {row: (request[0], None, None, None) for row, request in group.items()}

    def _owner(self, state: Any) -> Policy:
        version, mark = self._parsed(_split(state)[0])
        try:
            return self._at(version, mark)[1]
        except Error:  # An episode can be ended in the log without its server.
            return self

    def _on_current(self, use: Callable[[int], Any]) -> Any:
        version = self._server.version()
        try:
            return use(version)
        except NotServedError:  # Replaced between the two calls, before any episode was on it.
            return use(self._server.version())

    def _at(self, version: int, mark: int | None = None) -> tuple[int, Policy]:
        """Asks the server unless `mark` is the one last seen, so at each episode's start."""
        known = self._known.get(version)
        if known is None or known[0] != mark:
            text = self._server.describe(version)
            known = self._known[version] = zlib.crc32(text), text
        if mark not in (None, known[0]):
            raise NotServedError(_REUSED)
        return known[0], self._policy(version, known[1])

    def _parsed(self, text: bytes) -> tuple[int, int]:
        """A tag's version and mark."""
        parts = np.frombuffer(text, np.float32).tolist()
        is_valid = all(x.is_integer() and 0 <= x <= 0xFFFF for x in parts)
        if not (is_valid and len(parts) == len(_SHIFTS) and parts[0] < 0x8000):
            raise DataError(
                "`state` does not end in a model's version. Pass what this policy's last `act` "
                "returned, or None to start an episode."
            )
        tag = sum(int(x) << shift for x, shift in zip(parts, _SHIFTS, strict=True))
        version, mark = divmod(tag, 2**32)
        if (pinned := self._server.address.version) not in (None, version):
            raise DataError(
                f"`state` is from version {version}, but this policy is version {pinned}."
            )
        return version, mark


def _split(state: Any) -> tuple[bytes, Any]:
    """Its tag, which is empty if it is no array, and the model's own state."""
    try:
        state = np.asarray(state, np.float32)
        return state[-len(_SHIFTS) :].tobytes(), state[: -len(_SHIFTS)]
    except (ValueError, TypeError, IndexError, OverflowError):
        return b"", state


def _gone(version: int, reason: object) -> CheckpointError:
    return CheckpointError(
        f"This episode began on version {version}, which is gone from the server, and its state "
        "means nothing to another version. Start a new episode, or replay this one with "
        f"`prev_action=`. {reason}"
    )
