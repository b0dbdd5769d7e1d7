"""Rank 0's path and disk are the ones that count. A rank that cannot reach them sends or gets the bytes instead."""

import contextlib
import functools
import itertools
import os
import secrets
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.group import Group, Pending
from equishard.backends.torch.comm.world import World
from equishard.checkpoint import Shard, commit
from equishard.checkpoint.files import Block, reporting, write_blocks
from equishard.checkpoint.writer import is_shard_file

_BLOCK = 2**22  # bytes
_TAG = 2


def find_destination(path: str | os.PathLike[str], world: World) -> tuple[Path, list[int]]:
    """Rank 0's folder, which this creates, and the ranks that do not see it. Collective."""
    if world.all.size == 1:
        return Path(path).absolute(), []
    # The name is one that a later save removes, should this process be killed.
    marker = Path(world.all.from_rank(0, str(Path(path, f"manifest-{secrets.token_hex(4)}.tmp").absolute())))
    with world.together(), reporting(f"write to {marker.parent}"):
        if world.rank == 0:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    sees = world.all.exchange(_can_open(marker))
    if world.rank == 0:
        with contextlib.suppress(OSError):
            marker.unlink()
    return marker.parent, [rank for rank, seen in enumerate(sees) if not seen and rank]


def write_checkpoint(shard: Shard, folder: Path, remote: list[int], world: World) -> None:
    """Write and commit the ranks' shards. Rank 0 writes those of the `remote` ranks. Collective."""
    names = dict(enumerate(world.all.collect(shard.file) if remote else ())) | {world.rank: shard.file}
    senders = remote if world.rank == 0 else []
    files = {rank: folder / names[rank] for rank in (world.rank, *senders)}
    try:
        with world.together(), _receiving(world.all, senders) as streams:
            if world.rank in remote:
                _send(world.all, 0, shard.blocks())
            else:
                shard.write(folder)
            for sender, blocks in zip(senders, streams, strict=True):
                with reporting(f"write {files[sender]}"):
                    write_blocks(files[sender], blocks)
    except Exception:
        for file in files.values():  # only here: once rank 0 may have committed, they are the checkpoint
            with contextlib.suppress(OSError):
                file.unlink()
        raise
    records = world.all.collect(shard.record())
    with world.together():
        if world.rank == 0:
            commit(folder, records)


@contextlib.contextmanager
def readable(path: str | os.PathLike[str], world: World) -> Iterator[str]:
    """Where this rank finds the file or folder that rank 0 has at `path`. Collective.

    A machine that lacks it gets a copy in its temporary folder, which lasts as long as the context.
    """
    if world.all.size == 1:
        yield os.fspath(path)
        return
    own = _fingerprint(Path(path))
    given, source, wanted = world.all.from_rank(0, [os.fspath(path), str(Path(path).absolute()), own])
    if wanted is None:  # a URL, or a mistake that the reader will name
        yield given
        return
    place = os.fspath(path) if own == wanted else None
    with contextlib.ExitStack() as cleanup:
        offered = source
        while True:
            if place is None and _fingerprint(Path(offered)) == wanted:
                place = offered
            places = world.all.exchange(place)
            if None not in places:
                break
            receiver = places.index(None)
            offered = _copy(Path(source), receiver, world, cleanup)
            if world.rank == receiver:
                place = offered
        assert place is not None
        yield place


def _copy(source: Path, receiver: int, world: World, cleanup: contextlib.ExitStack) -> str:
    """From rank 0 to a temporary folder of `receiver`. Returns the copy's path."""
    names, target = [], None
    action = f"copy {source}, which only rank 0 can read, to the temporary folder (TMPDIR chooses its place)"
    with world.together(), reporting(action):
        if world.rank == 0:
            names = [str(file.relative_to(source)) for file in _files(source)]
        if world.rank == receiver:
            target = os.path.join(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="equishard-")), source.name)
    said = world.all.exchange([names, target])
    target = said[receiver][1]
    for name in said[0][0]:
        with world.together(), reporting(action):
            if world.rank == 0:
                _send(world.all, receiver, _read(source / name))
            elif world.rank == receiver:
                with _receiving(world.all, [0]) as (blocks,):
                    Path(target, name).parent.mkdir(parents=True, exist_ok=True)
                    write_blocks(Path(target, name), blocks)
    return target


def _can_open(path: Path) -> bool:
    try:
        path.open("r+b").close()
    except OSError:
        return False
    return True


def _files(path: Path) -> list[Path]:
    return sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]


def _fingerprint(path: Path) -> str | None:
    """Of the names, and of the sizes and first bytes of all but the ranks' files. None if there is nothing to read."""
    found: list[object] = []
    try:
        listing = list(os.walk(path)) if path.is_dir() else [(str(path.parent), [], [path.name])]
        for folder, _, names in sorted(listing):
            found += [os.path.relpath(folder, path), *sorted(names)] if names and path.is_dir() else []
            for name in sorted(itertools.filterfalse(is_shard_file, names)):
                with open(os.path.join(folder, name), "rb") as opened:
                    found.append((zlib.crc32(opened.read(2**16)), opened.seek(0, os.SEEK_END)))
    except OSError:
        return None
    return digest(found) if found else None


def _read(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(functools.partial(file.read, _BLOCK), b"")


def _send(group: Group, peer: int, blocks: Iterable[Block]) -> None:
    """Each block follows its length. A length of 0 ends the file, also after an error."""

    def send(tensor: torch.Tensor) -> None:
        Pending([group.host.send([tensor], peer, _TAG)], "The sending of a checkpoint's file", group.explain).wait()

    try:
        for block in filter(len, blocks):
            send(torch.tensor([len(block)], device="cpu"))
            send(torch.frombuffer(bytearray(block), dtype=torch.uint8))
    finally:
        send(torch.tensor([0], device="cpu"))


def _receive(group: Group, peer: int) -> Iterator[Block]:
    def receive(count: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(count, dtype=dtype, device="cpu")
        Pending([group.host.recv([tensor], peer, _TAG)], "The receiving of a checkpoint's file", group.explain).wait()
        return tensor

    while length := int(receive(1, torch.long)):
        yield receive(length, torch.uint8).numpy().data


@contextlib.contextmanager
def _receiving(group: Group, peers: list[int]) -> Iterator[list[Iterator[Block]]]:
    """A file from each peer. What the body leaves unread is dropped, so that no sender waits for ever."""
    streams = [_receive(group, peer) for peer in peers]
    try:
        yield streams
    finally:
        for stream in streams:
            for _ in stream:
                pass
