"""MLU: which layers are deep, and in which rounds they travel."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from trisafed.common.constants import GOLDEN_RATIO
from trisafed.common.errors import TrisaFedError
from trisafed.common.layout import Layout, Role, TensorSpec, plain_name
from trisafed.common.plugins import suggestion
from trisafed.common.settings import Layers
from trisafed.server.rules.facts import Task
from trisafed.server.rules.state import State

_LEAST_CHANGE = 0.25  # of the mean


def is_full_round(closed_rounds: int, settings: Layers) -> bool:
    """After the warm-up, the last `full` rounds of each `phase` exchange every layer."""
    since_warmup = closed_rounds - settings.warmup
    return since_warmup < 0 or since_warmup % settings.phase >= settings.phase - settings.full


def carried(
    layout: Layout, state: State, client: str, settings: Layers
) -> tuple[bool, tuple[int, ...]]:
    """Whether a client's next task uploads all layers, and if not, which of the deep groups."""
    if settings.choose == "rounds":
        return is_full_round(state.version, settings), ()
    sizes = {i: group.size for i, group in enumerate(layout) if group.deep and group.size}
    if not sizes or state.version < settings.warmup or not sizes.keys() <= state.moves.keys():
        return True, ()
    # Each client counts its own turns, or one could get a layer in none of them. Clients and
    # layers start at different places, so that a round has some carrier for each layer.
    turn = state.members[client].updates if client in state.members else 0
    start = state.members[client].number if client in state.members else len(state.members)
    groups = tuple(
        index
        for index, rate in travel_rates(sizes, state.moves, settings.full / settings.phase).items()
        if (turn * rate + (start + index) * GOLDEN_RATIO) % 1 < rate
    )
    return (True, ()) if len(groups) == len(sizes) else (False, groups)


def travel_rates(
    sizes: Mapping[int, int], moves: Mapping[int, float], budget: float
) -> dict[int, float]:
    """The share of tasks that carry each group, such that `budget` of all values travel.

    It follows the group's change for each value, which leaves the least out for the bytes.
    """
    changes = {index: moves[index] / math.sqrt(size) for index, size in sizes.items()}
    room = budget * sum(sizes.values())
    # A group that never travelled could not show that it has begun to change.
    least = _LEAST_CHANGE * sum(changes[i] * sizes[i] for i in sizes) / sum(sizes.values()) or 1
    demands = {index: max(change, least) for index, change in changes.items()}
    total, rates = sum(demands[index] * sizes[index] for index in sizes), {}
    for index in sorted(sizes, key=demands.__getitem__, reverse=True):
        rates[index] = 1 if budget == 1 else min(1, room * demands[index] / total)
        room, total = room - rates[index] * sizes[index], total - demands[index] * sizes[index]
    return dict(sorted(rates.items()))


def scope(layout: Layout, task: Task) -> list[int]:
    """The trained groups that a task uploads."""
    return [
        index
        for index, group in enumerate(layout)
        if group.role is Role.TRAINED and (task.deep or not group.deep or index in task.groups)
    ]


def matching(specs: Sequence[TensorSpec], patterns: Sequence[str], setting: str) -> set[str]:
    """The tensors that the patterns name. A module's name stands for all that is in it."""
    names = {plain_name(name): spec.name for spec in specs for name in spec.names}
    found: set[str] = set()
    for pattern in patterns:
        hits = {
            tensor
            for name, tensor in names.items()
            if fnmatchcase(name, pattern) or fnmatchcase(name, pattern + ".*")
        }
        if not hits:
            hint = suggestion(pattern, list(names)[:1000])[:300]
            raise TrisaFedError(f"{setting}: '{pattern}' matches no tensor of the model; {hint}")
        found |= hits
    return found


def deep_tensors(specs: Sequence[TensorSpec], settings: Layers) -> set[str]:
    trained = [spec for spec in specs if spec.role is Role.TRAINED]
    named_shallow = matching(specs, settings.shallow, "layers.shallow")
    named_deep = matching(specs, settings.deep, "layers.deep")
    layers = _shallow_layers(trained, settings)
    late = [spec for spec in trained if spec.layer not in layers]
    automatic = {spec.name for spec in late} if _saves_much(late, specs, settings) else set()
    everything = {spec.name for spec in trained}
    deep = ((automatic - named_shallow) | named_deep) & everything
    return set() if deep == everything else deep  # a round has to carry something


def _saves_much(late: Sequence[TensorSpec], specs: Sequence[TensorSpec], settings: Layers) -> bool:
    """Dropping deep changes slows learning, which small models and adapters get little for."""
    values = sum(spec.values for spec in late)
    frozen = sum(spec.values for spec in specs if spec.role is Role.FROZEN)
    return not settings.min_deep or values >= max(settings.min_deep, frozen // 10)


def _shallow_layers(trained: Sequence[TensorSpec], settings: Layers) -> set[str]:
    """The earliest layers that fit the share, passing over leading tables such as embeddings."""
    sizes: Counter[str] = Counter()
    for spec in trained:
        sizes[spec.layer] += spec.values
    room = settings.shallow_share * sizes.total()
    head = next(reversed(sizes), "")
    head_size = sizes.pop(head, 0)
    shallow: set[str] = set()
    for layer, size in sizes.items():
        if size <= room:
            shallow.add(layer)
            room -= size
        elif shallow:
            break
    if settings.shallow_head and head_size <= settings.shallow_share * sizes.total():
        shallow.add(head)
    return shallow
