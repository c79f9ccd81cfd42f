"""The functions of the relay process, which is Ray's driver. When it ends, Ray ends its actors.

It is a process of its own because connecting cannot be given a time limit, or be interrupted, and because a caller
of the Python API may have its own session of Ray.
"""

import logging
import pickle
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from math import ceil, floor
from multiprocessing.connection import Connection
from pathlib import Path
from threading import Thread
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, OutOfMemoryError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tokenpace.cluster import agent
from tokenpace.cluster.devices import Device, Need
from tokenpace.errors import InputError, one_line
from tokenpace.records import Settings
from tokenpace.worker.protocol import Failed

_FREE_CPU_SECONDS = 10
_PLACING_SECONDS = 60
_RESERVING_SECONDS = 15
_VERDICT_SECONDS = 60  # for Ray to decide whether a silent node is dead


@dataclass(frozen=True)
class _PlacedAgent:
    """A node agent, with its node's id and address."""

    actor: Any
    node: str
    address: str


_agents: list[_PlacedAgent] = []
_agent_kinds: dict[str, Any] = {}  # by node, with the resources of one of its devices
_worker_keys = count()


def connect(address: str) -> bool:
    """Join the cluster, and return whether it has a node on another host than this."""
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many kinds.
        raise InputError(f"cannot join the Ray cluster at {address}: {one_line(error)}") from None
    ray.cloudpickle.register_pickle_by_value(agent)
    addresses = {node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]}
    return bool(addresses - {ray.util.get_node_ip_address()})


def place(wanted: int, workers_each: int) -> list[tuple[str, str]]:
    """Spread so many agents over the nodes, unless all are still there. Return each one's node and its address."""
    if not (_agents and _are_alive(_agents)):
        for one in _agents:
            ray.kill(one.actor)
        _agents.clear()
        # Each worker has a thread that waits for its replies and one that hands it calls.
        options = {"num_cpus": _cpus_each(wanted), "max_concurrency": 2 * workers_each + 2}
        kind = ray.remote(scheduling_strategy="SPREAD", **options)(agent.NodeAgent)
        _agents.extend(_checked([kind.remote() for _ in range(wanted)]))
    return [(one.node, one.address) for one in _agents]


def reserve(need: Need) -> tuple[list[Device], list[str]]:
    """Put an agent on each device, with all of Ray's resources for it, so that Ray puts nothing else there.

    Return the devices, and the addresses of the nodes where another job has one.
    """
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    with_gpus = [node for node in nodes if node["Resources"].get("GPU") and need != "cpus"]
    asked = {}
    for node in sorted(with_gpus or nodes, key=lambda node: node["NodeManagerAddress"]):
        gpus = int(node["Resources"]["GPU"]) if with_gpus else 0
        shares = gpus if gpus and need == "one_gpu" else 1
        # Rounding down keeps the shares from adding up to more than there is. Ray takes no fraction above 1.
        cpus = node["Resources"]["CPU"] // shares or floor(100 * node["Resources"]["CPU"] / shares) / 100
        there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        kind = ray.remote(scheduling_strategy=there, num_cpus=cpus, num_gpus=gpus // shares, max_concurrency=4)
        _agent_kinds[node["NodeID"]] = kind(agent.NodeAgent)
        for actor in (_agent_kinds[node["NodeID"]].remote() for _ in range(shares)):
            asked[actor.describe.remote()] = (actor, node["NodeManagerAddress"])
    _, late = ray.wait(list(asked), num_returns=len(asked), timeout=_RESERVING_SECONDS) if asked else ([], [])
    for reference in late:
        ray.kill(asked[reference][0])
    if len(late) == len(asked):
        what = "GPU" if with_gpus and need == "one_gpu" else "whole node"
        raise InputError(f"the Ray cluster had no {what} free within {_RESERVING_SECONDS} s: a case needs its own")
    _agents[:] = _checked([actor for reference, (actor, _) in asked.items() if reference not in late])
    found = ray.get([one.actor.identify.remote(place, str(Path.cwd())) for place, one in enumerate(_agents)])
    per_node = Counter(address for _, address in asked.values())
    found = [replace(one, shares_cpus=bool(one.gpu_ids) and per_node[one.node] > 1) for one in found]
    busy = list(dict.fromkeys(asked[reference][1] for reference in late))
    return sorted(found, key=str), busy


def renew(place: int) -> list[str] | None:
    """Put a new agent where Ray ended one. Return the GPUs that it was given, or None if it did not start."""
    old = _agents[place]
    _agents[place] = new = replace(old, actor=_agent_kinds[old.node].remote())
    try:
        device: Device = ray.get(new.actor.identify.remote(place, str(Path.cwd())), timeout=_PLACING_SECONDS)
    except RayError:
        ray.kill(new.actor)
        return None
    return device.gpu_ids


def release(places: list[int]) -> None:
    """End these agents, so that Ray can give their devices to other jobs."""
    for place in places:
        ray.kill(_agents[place].actor)


def _are_alive(placed: list[_PlacedAgent]) -> bool:
    """Wait for Ray's verdict on every agent. Until it has one, it would count a dead node's CPUs as free."""
    deadline = time.monotonic() + _VERDICT_SECONDS

    def is_alive(actor: Any) -> bool:
        while (left := deadline - time.monotonic()) > 0:
            try:
                return bool(ray.get(actor.describe.remote(), timeout=left))
            except ActorUnavailableError:
                time.sleep(0.5)
            except RayError:
                break
        return False

    return sum(is_alive(one.actor) for one in placed) == len(placed)


def _cpus_each(agents: int) -> float:
    """Return the CPUs for each agent: one, or if too few are free, the share of one with which all fit."""
    deadline = time.monotonic() + _FREE_CPU_SECONDS
    while not (free := int(ray.available_resources().get("CPU", 0))):
        if time.monotonic() > deadline:
            raise InputError("the Ray cluster has no free CPU")
        time.sleep(0.2)
    return 1 / ceil(agents / free)


def _checked(actors: list[Any]) -> list[_PlacedAgent]:
    """Wait for the actors to start, and refuse a node whose tokenpace is not this one."""
    own, deadline = agent.installed(), time.monotonic() + _PLACING_SECONDS
    pending = {actor.describe.remote(): actor for actor in actors}
    placed: list[_PlacedAgent] = []
    while pending:
        if not (ready := ray.wait(list(pending), timeout=max(0, deadline - time.monotonic()))[0]):
            raise InputError(f"Ray started only {len(placed)} of {len(actors)} actors within {_PLACING_SECONDS} s")
        try:
            node, address, theirs = ray.get(ready[0])
        except RayError as error:
            raise InputError(f"Ray could not start an actor: {one_line(error)}") from None
        if not (own and theirs and own[1] == theirs[1] and (own[0] == theirs[0] or None in (own[0], theirs[0]))):
            raise InputError(f"the node {address} has {_named(theirs)}, and this has {_named(own)}: install the same")
        placed.append(_PlacedAgent(pending.pop(ready[0]), node, address))
    return placed


def _named(found: tuple[str | None, str] | None) -> str:
    return f"tokenpace {found[0] or 'of no known version'} (source {found[1]})" if found else "no tokenpace"


def attach(number: int, settings: Settings, who: str, descriptor: int) -> None:
    """Start a worker at an agent, and relay between it and a channel to the parent. An empty call ends it."""
    actor, key, channel = _agents[number].actor, next(_worker_keys), Connection(descriptor)
    started = actor.start.remote(key, settings, who)

    def pass_calls_on() -> None:
        with suppress(EOFError, OSError):
            while call := channel.recv_bytes():
                # Calls are still read once the actor is dead, or the parent would block in sending a long one.
                with suppress(RayError):
                    ray.get(started)
                    ray.get(actor.ask.remote(key, call))  # Waiting for each keeps them in order.
        actor.end.remote(key)

    def pass_replies_back() -> None:
        is_there = True
        while is_there:
            try:
                ray.get(started)
                replies, is_there = ray.get(actor.replies.remote(key))
            except RayError as error:
                replies, is_there = [pickle.dumps(_failure(who, error))], False
            with suppress(OSError):  # The parent has hung up, and the worker is about to end.
                for reply in replies:
                    channel.send_bytes(reply)

    for relay in (pass_calls_on, pass_replies_back):
        Thread(target=relay, daemon=True).start()


def _failure(who: str, error: Exception) -> Failed:
    if isinstance(cause := getattr(error, "cause", None), InputError):
        return Failed(None, f"{who}: {cause}", is_death=True)
    if isinstance(error, OutOfMemoryError):
        return Failed("out_of_memory", f"Ray ended {who}, as memory there ran out", is_death=True, is_lost=True)
    return Failed("error", f"Ray lost {who}, or its node ({type(error).__name__})", is_death=True, is_lost=True)
