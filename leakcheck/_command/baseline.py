"""Compares findings with those of an earlier run, so that only new and grown ones fail.

    baseline = Baseline(path, depth)        # Raises InputError if the file is neither a baseline nor a report.
    findings = baseline.compare(findings)   # After suppressions, and with the policy set.

`PassOrFail` does both when the options name a baseline. `compare` keeps no state, so it can judge one test at a time.

Findings are matched in three steps, from the surest:
1. The same identity, through lines with the same text.
2. The same identity. What is left of its earlier figures is one allowance, since a line may have been edited.
3. A chain of calls that is part of the other, since a tail call or the depth limit leaves frames out.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from leakcheck._analysis.findings import (
    HANDLE_LEAK,
    NO_SYMBOLS,
    Amount,
    Comparison,
    Error,
    Findings,
    Improvement,
    Leak,
    Policy,
    Standing,
    amount_of,
)
from leakcheck._ledger.stacks import DEFAULT_CALLERS, Frame
from leakcheck._report import baseline_file, json_report
from leakcheck._report.baseline_file import Entry
from leakcheck._report.identity import Call, Identity
from leakcheck._report.repository import Repository, Source
from leakcheck._support.grouping import grouped

# The command puts its baseline's path here, for `pytest --leakcheck`.
BASELINE_VARIABLE = "LEAKCHECK_BASELINE"
# Each chain is tried against at most this many others, which keeps the cost linear.
_MAX_CANDIDATES = 32
# Every program or test file may have a function of such a name.
_COMMON_NAMES = ("main", "<", "test", "Test")


_Name = tuple[Identity, bool]


class _Key(NamedTuple):
    identity: Identity
    fails: bool  # What was tolerated as a warning, or as a kind that does not fail, excuses nothing worse.
    digests: tuple[str, ...]

    @property
    def name(self) -> _Name:
        return self.identity, self.fails


_Records = dict[_Key, list[Leak | Error]]


def _in_one_rank(found: Leak | Error) -> Leak | Error:
    """Returns the record as if one process had it all, so that its totals are compared."""
    return found._replace(processes=(), by_rank=())


def _total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


def _exceeds(amount: Amount, limit: Amount) -> bool:
    return any(figure > most for figure, most in zip(amount, limit, strict=True))


def _same_file(one: str, other: str) -> bool:
    shorter, longer = sorted((one, other), key=len)
    return not shorter or f"/{longer}".endswith(f"/{shorter}")


def _same_call(one: Call, digest: str, other: Call, other_digest: str) -> bool:
    has_moved = bool(digest) and digest == other_digest and not one.function.startswith(_COMMON_NAMES)
    return one.function == other.function and (has_moved or _same_file(one.path, other.path))


def _is_part_of(part: _Key, whole: _Key, record: Leak | Error) -> bool:
    """Whether `part` is `whole` with frames left out. `record` is one that has the key `whole`."""
    calls, at = whole.identity.calls, 0
    for number, (call, digest) in enumerate(zip(part.identity.calls, part.digests, strict=True)):
        if at == len(calls):
            return number > 1 and len(record.stack) >= DEFAULT_CALLERS  # `whole` was cut off here.
        while not _same_call(call, digest, calls[at], whole.digests[at]):
            if (at := at + 1) == len(calls):
                return False
        # Only a native tail call hides the innermost function, and its caller's line then reads the same.
        may_be_tail_call = record.stack[0].library and len({digest, whole.digests[at]} - {""}) < 2
        if at and not number and not may_be_tail_call:
            return False
        at += 1
    return bool(at)


class _Index:
    """Finds the chains that may be the same as a given one."""

    def __init__(self, records: _Records) -> None:
        self.records = records
        self._named = grouped(records, lambda key: key.name)
        self._calling: dict[tuple[str, bool, str], list[_Key]] = defaultdict(list)
        for key in records:
            for function in {call.function for call in key.identity.calls}:
                self._calling[key.identity.sort, key.fails, function].append(key)

    def _sharing_a_function(self, key: _Key) -> Iterator[list[_Key]]:
        lists = (
            self._calling.get((key.identity.sort, key.fails, call.function)) for call in key.identity.calls
        )
        return filter(None, lists)

    def wholes_of(self, part: _Key) -> Iterator[_Key]:
        candidates: list[_Key] = min(self._sharing_a_function(part), key=len, default=[])
        return (key for key in candidates[:_MAX_CANDIDATES] if _is_part_of(part, key, self.records[key][0]))

    def near(self, keys: Iterable[_Key]) -> _Records:
        found: list[_Key] = []
        for key in keys:
            found += self._named.get(key.name, ())
            found += (other for others in self._sharing_a_function(key) for other in others[:_MAX_CANDIDATES])
        return {key: self.records[key] for key in found}


def _with_more(side: _Records, other: _Records) -> _Records:
    """Returns the records of each identity that has higher figures on this side than on the other."""
    mine: dict[_Name, Amount] = defaultdict(Amount)
    theirs: dict[_Name, Amount] = defaultdict(Amount)
    for totals, records in ((mine, side), (theirs, other)):
        for key in records:
            totals[key.name] = _total([totals[key.name], *map(amount_of, records[key])])
    return {key: records for key, records in side.items() if _exceeds(mine[key.name], theirs[key.name])}


def _pools(earlier: _Records, present: _Records) -> Iterator[tuple[list[_Key], list[Leak | Error]]]:
    """Yields earlier and present findings that cannot be told apart for sure, and so share one allowance."""
    leaders: dict[_Name, _Name] = {}

    def leader(key: _Key) -> _Name:
        name = key.name
        while (above := leaders.setdefault(name, name)) != name:
            leaders[name] = leaders[above]
            name = above
        return name

    old, new = _with_more(earlier, present), _with_more(present, earlier)
    for parts, wholes in ((old, _Index(new)), (new, _Index(old))):
        for part in parts:
            for whole in wholes.wholes_of(part):
                leaders[leader(part)] = leader(whole)
    before, now = grouped(earlier, leader), grouped(present, leader)
    for name in before | now:
        yield before[name], [record for key in now[name] for record in present[key]]


class _Tally:
    """One comparison."""

    def __init__(self, earlier: _Records, present: _Records) -> None:
        self.standings: dict[int, Standing] = {}  # By each present record's id.
        self.improvements: list[Improvement] = []
        self._earlier = earlier
        self._used: dict[_Key, Amount] = {}
        left_over, unmatched = dict(earlier), {}
        for key, records in present.items():
            if key in earlier and any(key.digests):
                standing = self._judge(records, _total(map(amount_of, earlier[key])))
                self._used[key] = standing.present
                if standing.state != "known" or standing.present == standing.earlier:
                    del left_over[key]
            else:
                unmatched[key] = records
        for keys, records in _pools(left_over, unmatched):
            self._settle(keys, records)

    def _judge(self, records: Sequence[Leak | Error], allowed: Amount) -> Standing:
        present = _total(map(amount_of, records))
        state = "known" if not _exceeds(present, allowed) else "grown" if any(allowed) else "new"
        standing = Standing(state, allowed, present)
        self.standings.update((id(record), standing) for record in records)
        return standing

    def _settle(self, keys: list[_Key], present: list[Leak | Error]) -> None:
        # Records whose figures did not change are paired off, so that the blame falls on the others.
        old = Counter(amount_of(each) for key in keys if key not in self._used for each in self._earlier[key])
        new = Counter(map(amount_of, present))
        paired = Counter({amount: count for amount, count in new.items() if count <= old[amount]})
        changed = []
        for record in present:
            if amount_of(record) in paired:
                self._judge([record], amount_of(record))
            else:
                changed.append(record)

        rest: list[Improvement] = []
        for key in keys:
            records = []
            for record in self._earlier[key]:
                if key not in self._used and paired[amount_of(record)]:
                    paired[amount_of(record)] -= 1
                else:
                    records.append(record)
            if records:
                rest.append(
                    Improvement(records[0], _total(map(amount_of, records)), self._used.get(key, Amount()))
                )
        if not changed:
            self.improvements += rest
            return
        earlier, used = _total(each.earlier for each in rest), _total(each.present for each in rest)
        standing = self._judge(
            changed, Amount(*(was - gone for was, gone in zip(earlier, used, strict=True)))
        )
        if standing.state == "known" and standing.present != standing.earlier:
            self.improvements.append(Improvement(changed[0], earlier, _total([used, standing.present])))


def _by_key(entries: Iterable[Entry], policy: Policy) -> _Records:
    records: _Records = {}
    for identity, digests, found in entries:
        if found.kind == HANDLE_LEAK and policy.handles == "no":
            continue  # It was not looked for, so it has not gone.
        # 0.2.0 called most native leaks possible, and they are the same ones now that they are definite.
        kind = "definite" if isinstance(found, Leak) and found.is_native else found.kind
        fails = policy.fails(found._replace(kind=kind, baseline=None))
        records.setdefault(_Key(identity, fails, digests), []).append(found)
    return records


def _known_by_totals(earlier: _Records, present: _Records) -> dict[int, Standing]:
    """A report of 0.2.0 does not say how much each rank leaked, so a total that has not grown must pass too."""
    before, now = ({key: list(map(_in_one_rank, side[key])) for key in side} for side in (earlier, present))
    standings = _Tally(before, now).standings
    pairs = (pair for key in present for pair in zip(present[key], now[key], strict=True))
    return {id(found): standings[id(copy)] for found, copy in pairs if standings[id(copy)].state == "known"}


def _without_native(records: _Records) -> _Records:
    return {
        key: found for key, found in records.items() if not any(frame.library for frame in found[0].stack)
    }


class Baseline:
    def __init__(self, path: str, depth: int | None = None) -> None:
        """`depth` is how many frames of a leak's stack count, as --leak-resolution has it."""
        self._path, self._depth = path, depth
        self._repository = Repository()
        decoders = {baseline_file.FORMAT: baseline_file.decode, json_report.FORMAT: self._entries_of_report}
        self._entries = json_report.read(path, decoders)
        self._has_totals = any(
            len({each.rank for each in entry.found.processes}) > 1 for entry in self._entries
        )
        self._by_policy: dict[Policy, _Index] = {}

    def _entries_of_report(self, document: object) -> list[Entry]:
        report, sources = json_report.decode(document)

        def earlier_source(frame: Frame) -> Source:
            # The line that is at that place now says nothing of the one that was there.
            return sources.get((frame.file, frame.line)) or Source(self._repository.source(frame).path)

        return list(baseline_file.entries(report, earlier_source, self._depth))

    def compare(self, findings: Findings, *, is_whole: bool = True) -> Findings:
        """Returns the findings with each one's `baseline` set, and with what shrank or went in `comparison`.

        A part of a run, such as one test, gets no `comparison`, and its cost does not grow with the baseline.
        """
        policy = findings.policy
        if policy not in self._by_policy:
            self._by_policy[policy] = _Index(_by_key(self._entries, policy))
        index = self._by_policy[policy]
        present = _by_key(baseline_file.entries(findings, self._repository.source, self._depth), policy)
        earlier = index.records if is_whole else index.near(present)
        if any(error.kind == NO_SYMBOLS for error in findings.errors):
            # Native findings with no names would all seem new, and those of the baseline gone.
            earlier, present = _without_native(earlier), _without_native(present)
        tally = _Tally(earlier, present)
        standings = tally.standings
        if self._has_totals:
            standings = standings | _known_by_totals(earlier, present)
        comparison = Comparison(self._path, tuple(tally.improvements)) if is_whole else None
        findings = findings.map(lambda found: found._replace(baseline=standings.get(id(found))))
        return findings._replace(comparison=comparison)
